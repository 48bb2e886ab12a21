from itertools import pairwise

import pytest

from tasks_app import jobs
from tasks_app.exceptions import WrongState
from tasks_app.jobs.defining import definitions
from tasks_app.models import Job, Tenant
from tasks_app.schedules import After
from tests.support.jobs import STEPS, work

pytestmark = pytest.mark.usefixtures("clock")


def chain(*names):
    first = jobs.define(names[0], steps=STEPS)
    pairs = pairwise(names)
    return [first, *(jobs.define(name, schedule=After(leader), steps=STEPS) for leader, name in pairs)]


def names(**filters):
    return sorted(Job.objects.filter(**filters).values_list("name", flat=True))


def test_a_follower_that_stays_holds_back_only_its_own_chain():
    (a, b, _), others = chain("a", "b", "c"), chain("x", "y", "z")

    refusals = definitions.delete_many([a, b, *others])

    assert refusals == {a.pk: "the job “b” follows it, and stays", b.pk: "the job “c” follows it, and stays"}
    assert names() == ["a", "b", "c"]


def test_jobs_that_name_each_other_move_together_or_stay():
    acme = Tenant.objects.create(name="acme")
    (a, b), (_, q), together = chain("a", "b"), chain("p", "q"), chain("x", "y")
    jobs.define("b", steps=STEPS, tenant=acme)

    refusals = definitions.move_many([a, b, q, *together], acme)

    assert refusals == {
        a.pk: "the job “b” follows it, and stays",
        b.pk: "the name is taken there",
        q.pk: "it follows “p”, which would not be there",
    }
    assert names(tenant=acme) == ["b", "x", "y"]


@pytest.mark.parametrize(("step", "verb"), [(jobs.Pause, "pauses"), (jobs.Resume, "resumes")])
def test_a_job_that_a_step_switches_cannot_be_deleted(step, verb):
    job = jobs.define("sync", steps=STEPS)
    nightly = jobs.define("nightly", steps=[step("sync")])
    theirs = jobs.define("sync", steps=STEPS, tenant=Tenant.objects.create(name="acme"))

    with pytest.raises(WrongState, match=f"'nightly' {verb} 'sync'. Change its steps first"):
        jobs.delete(job)
    assert definitions.delete_many([job, theirs]) == {job.pk: f"the job “nightly” {verb} it, and stays"}

    assert definitions.delete_many([job, nightly]) == {}
    assert names() == []


@pytest.mark.parametrize(
    "rename",
    [lambda job: jobs.update(job, name="z"), lambda job: jobs.define("z", uuid=job.uuid, steps=STEPS)],
)
def test_a_step_follows_the_job_that_it_switches_to_its_new_name(rename):
    job, acme = jobs.define("sync", steps=STEPS), Tenant.objects.create(name="acme")
    steps = [jobs.Resume("sync"), *STEPS, jobs.Pause("sync").using(attempts=2)]
    nightly, theirs = jobs.define("nightly", steps=steps), jobs.define("nightly", steps=steps, tenant=acme)

    rename(job)
    jobs.run(nightly)
    work()

    assert not jobs.get("z").is_active
    assert (jobs.get(nightly).version, jobs.get(theirs).version) == (2, 1)
    same = [jobs.Resume("z"), *STEPS, jobs.Pause("z").using(attempts=2)]
    assert jobs.define("nightly", steps=same).version == 2


def test_a_rename_is_refused_if_the_old_name_would_come_back_into_a_step():
    job = jobs.define("sync", steps=STEPS)
    nightly = {"name": "nightly", "steps": [jobs.Pause("sync")]}
    jobs.define(**nightly)

    with pytest.raises(WrongState, match="'nightly' pauses 'sync'"):
        jobs.define_many([{"name": "z", "uuid": job.uuid, "steps": STEPS}, nightly])
    Job.objects.filter(name="nightly").update(origin="a setting")
    with pytest.raises(WrongState, match="'nightly' pauses 'sync'"):
        jobs.update(job, name="z")
    assert names() == ["nightly", "sync"]


def test_a_delete_drops_the_runs_that_wait_at_once_and_says_why():
    job = jobs.define("a", steps=STEPS)
    under_way, waiting = jobs.run(job), jobs.run(job)

    jobs.delete(job)
    assert jobs.get_run(waiting).why_skipped == "The job was deleted"
    work()

    assert [jobs.get_run(run).status for run in (under_way, waiting)] == ["succeeded", "skipped"]
