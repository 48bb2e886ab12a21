from datetime import timedelta

import pytest

from tasks_app import jobs, task
from tasks_app.core.options import TaskOptions
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.base import is_privileged
from tasks_app.models import Tenant, WorkerTask
from tasks_app.schedules import Cron, InvalidSchedule, Schedule
from tasks_app.worker import inline
from tests.sample.step_kinds import Greet

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("step", "description", "privileged"),
    [
        (jobs.Shell("a\n  b", env={"KEY": "hush"}, timeout=5), "a ↵ b", True),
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
    inline.run_due()
    assert "only as a step of a job" in alone.run.error
    assert active() == [True, True, True]

    run_step(jobs.Pause("sync"), tenant=acme)
    assert active() == [False, True, True]
    run_step(jobs.Pause("sync"))
    run_step(jobs.Resume("sync"), tenant=acme)
    assert active() == [True, True, False]
    assert jobs.get(namesakes[0]).version == 3


@task
def plain():
    pass


@task(on_crash="rerun")
def repeatable():
    pass


@pytest.mark.parametrize(
    "step",
    [lambda **options: jobs.Call(plain.using(**options)), jobs.Call(plain).using, jobs.Shell("a").using],
)
def test_an_option_that_equals_its_default_still_comes_before_the_jobs(db, step):
    usual = {"on_crash": "rerun", "queue": "default", "attempts": 1, "timeout": None, "expires": None}
    jobs.run(jobs.define("a", steps=[step(**usual)], queue="other", attempts=3, timeout=5, expires=5))
    assert TaskOptions(**WorkerTask.objects.get().options) == TaskOptions()


def test_a_step_is_repeated_after_a_crash_only_if_its_task_says_so(db):
    for called in (plain, repeatable):
        jobs.run(jobs.define(called.type, steps=[jobs.Call(called)]))
    assert [TaskOptions(**row.options).on_crash for row in WorkerTask.objects.order_by("id")] == [
        "fail",
        "rerun",
    ]


def test_a_delay_that_a_step_would_lose_is_refused():
    with pytest.raises(InvalidInput, match="no run_after"):
        jobs.Call(plain.using(run_after=timedelta(hours=1)))


def test_methods_that_would_not_be_stored_are_refused(db):
    class Payday:
        def next_after(self, moment):
            return None

        def describe(self):
            return "Payday"

    class Quiet(jobs.Shell):
        def run(self):
            pass

    class Nightly(Cron):
        def __init__(self):
            super().__init__("0 3 * * *")

    for schedule in (type("Own", (Payday, Cron), {})("@daily"), type("Own", (Payday, Schedule), {})()):
        with pytest.raises(InvalidSchedule, match="without its own describe, next_after"):
            jobs.define("a", steps=[jobs.Shell("a")], schedule=schedule)
    for step in (Quiet("a"), type("Quiet", (jobs.Step,), {})()):
        for use in (step.to_json, step.as_task):
            with pytest.raises(InvalidInput, match="methods of Quiet"):
                use()
    job = jobs.define("a", steps=[type("Alias", (jobs.Shell,), {})("a")], schedule=Nightly())
    assert (job.schedule["expression"], job.steps[0]["type"]) == ("0 3 * * *", "belfry.shell")
