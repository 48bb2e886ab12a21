import pytest

from tasks_app import jobs
from tasks_app.engine import inline
from tasks_app.engine.drain import Drainer
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.base import is_privileged
from tasks_app.models import Tenant
from tests.sample.step_kinds import Greet

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("step", "description", "privileged"),
    [
        (jobs.Shell("a\n  b", env={"KEY": "hush"}, timeout=5), "a b", True),
        (jobs.Command("check", ("--tag", "a b")), "manage.py check --tag 'a b'", True),
        (jobs.SQL("SELECT 1"), "SELECT 1", True),
        (jobs.GenericAgent("auth.User", {"pk": 1}, "delete"), "Delete matching auth.User rows", True),
        (jobs.NatsPublish("a.b", {"c": 1}), "Publish to a.b", False),
        (jobs.Pause("other"), "Pause other", False),
        (jobs.Resume("other"), "Resume other", False),
        (Greet("Ada"), 'sample.greet {"whom":"Ada","times":1}', False),
    ],
)
def test_every_kind_is_stored_described_and_marked(step, description, privileged):
    assert jobs.Step.from_json(step.to_json()) == step
    assert step.describe() == description
    assert is_privileged(step.task_type) == privileged


def test_a_kind_of_ones_own_is_checked_and_run(run_step):
    stored = {"type": "sample.greet", "data": {"whom": "Ada", "times": 2}}
    assert run_step(stored).output == "Hello, Ada!\nHello, Ada!\n"
    with pytest.raises(InvalidInput, match="Greet at least once"):
        run_step({**stored, "data": {"whom": "Ada", "times": 0}})
    with pytest.raises(InvalidInput, match="The times of a Greet step"):
        Greet("Ada", times="twice")


def test_pause_and_resume_keep_to_their_own_tenant(run_step):
    acme, other, empty = (Tenant.objects.create(name=name) for name in ("acme", "other", "empty"))
    namesakes = [jobs.define("sync", steps=[Greet("Ada")], tenant=each) for each in (acme, other, None)]

    def active():
        return [jobs.get(job).is_active for job in namesakes]

    assert "There is no job 'sync'" in run_step(jobs.Pause("sync"), tenant=empty).error
    assert "is a tenant's" in run_step(jobs.Pause(str(namesakes[0].uuid))).error
    alone = jobs.Pause("sync").as_task().enqueue(job="sync")
    inline.run_due(Drainer("test"))
    assert "only as a step of a job" in alone.run.error
    assert active() == [True, True, True]

    run_step(jobs.Pause("sync"), tenant=acme)
    assert active() == [False, True, True]
    run_step(jobs.Pause("sync"))
    run_step(jobs.Resume("sync"), tenant=acme)
    assert active() == [True, True, False]
    assert jobs.get(namesakes[0]).version == 3
