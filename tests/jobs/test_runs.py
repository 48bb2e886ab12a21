"""A run, from step to step."""

from functools import partial

import pytest

from tasks_app import InvalidInput, WaitTimeout, jobs
from tasks_app.exceptions import WrongState
from tasks_app.jobs.scheduling import service
from tasks_app.models import Job, JobRun, WorkerTask
from tasks_app.models.loading import LoadedInBulk
from tasks_app.worker.inline import InlineWorker
from tests.sample.basics import add, fail, mark
from tests.sample.resumable import fail_once
from tests.support import journal
from tests.support.jobs import STEPS, marks, work
from tests.support.statements import round_trips

pytestmark = pytest.mark.django_db(transaction=True)


def started():
    return [entry.label for entry in journal.entries("start")]


def status(job):
    return jobs.statuses([jobs.get(job)])[job.pk]


def test_steps_run_in_order_each_on_record():
    job = jobs.define("job", steps=[*marks("a", "b"), jobs.Call(add, a=1, b=2)])
    run = jobs.run(job)
    assert status(job) == "due"
    with pytest.raises(WaitTimeout):
        jobs.wait(run, 0.01)

    work()

    run, job = jobs.wait(run, 0), jobs.get(job)
    assert started() == ["a", "b"]
    assert [step.owner_step for step in run.step_runs] == [0, 1, 2]
    assert run.step_runs.last().result == 3
    assert run.duration == pytest.approx(sum(step.duration for step in run.step_runs))
    assert (run.status, job.last_status, job.run_count, status(job)) == (
        "succeeded",
        "succeeded",
        1,
        "waiting",
    )


def test_the_first_failure_ends_a_run_which_resumes_there_in_its_own_version():
    job = jobs.define("job", steps=[*marks("a"), jobs.Call(fail_once), *marks("c")])
    run = jobs.run(job)
    work()
    failed = jobs.get_run(run)
    assert (failed.status, failed.step, started()) == ("failed", 1, ["a"])
    assert "The first time" in jobs.get(job).last_error

    jobs.update(job, steps=marks("other"))
    jobs.resume(run)
    work()

    job = jobs.get(job)
    assert (jobs.get_run(run).status, started()) == ("succeeded", ["a", "c"])
    assert (job.run_count, job.last_status, job.last_error) == (1, "succeeded", "")
    with pytest.raises(WrongState, match="neither failed nor cancelled"):
        jobs.resume(run)


def test_a_step_is_retried_before_its_run_fails():
    run = jobs.run(jobs.define("job", steps=[jobs.Call(fail, until_attempt=2), *marks("b")], attempts=2))

    work()

    assert [step.status for step in run.step_runs] == ["failed", "succeeded", "succeeded"]


def test_options_of_a_step_come_before_those_of_its_job():
    jobs.run(jobs.define("job", steps=[jobs.Call(add.using(priority=5), a=1)], priority=1, queue="slow"))

    task = WorkerTask.objects.get()
    assert (task.priority, task.queue, task.options["on_crash"]) == (5, "slow", "fail")


def test_asking_again_while_a_run_waits_adds_no_other():
    job = jobs.define("job", steps=STEPS)

    first, second, third = (jobs.run(job) for _ in range(3))

    assert (first.status, second.status, third) == ("running", "due", second)
    jobs.deactivate(job)
    with pytest.raises(WrongState, match="inactive"):
        jobs.run(job)


def test_cancelling_a_run_that_no_worker_has_begun_lets_the_next_start():
    job = jobs.define("job", steps=marks("a", "b"))
    first, second = jobs.run(job), jobs.run(job)
    assert jobs.cancel(second)
    third = jobs.run(job)

    assert jobs.cancel(first)
    assert not jobs.cancel(first)
    work()

    assert [jobs.get_run(run).status for run in (first, second, third)] == [
        "cancelled",
        "cancelled",
        "succeeded",
    ]
    assert (started(), jobs.get(job).run_count) == (["a", "b"], 1)


def test_a_run_by_hand_records_the_version_that_was_written_directly():
    job = jobs.define("job", steps=marks("a", "b"))
    Job.objects.update(steps=[step.to_json() for step in marks("c", "d")])

    run = jobs.run(job)
    work()

    assert (run.version, started()) == (2, ["c", "d"])


@pytest.mark.parametrize(
    ("notice", "ending"), [(lambda run: service.review(0), "failed"), (jobs.cancel, "cancelled")]
)
def test_a_run_whose_task_was_deleted_does_not_hold_its_job_for_ever(notice, ending):
    job = jobs.define("job", steps=STEPS)
    orphan, waiting = jobs.run(job), jobs.run(job)
    WorkerTask.objects.all().delete()

    notice(orphan)
    service.review(0)

    assert [jobs.get_run(run).status for run in (orphan, waiting)] == [ending, "running"]


def test_on_a_worker_a_run_outlasts_an_edit_and_a_delete_but_not_a_cancel(cluster):
    edited, cancelled = (
        jobs.define(name, steps=[jobs.Call(mark, label=name, gate=name), *marks(f"after {name}")])
        for name in ("edited", "cancelled")
    )
    going_on, stopped = jobs.run(edited), jobs.run(cancelled)
    cluster.worker()
    journal.wait_for("start", 2)
    assert status(edited) == "running"

    jobs.update(edited, steps=marks("new"), is_active=False)
    assert status(edited) == "inactive-running"
    jobs.delete(edited)
    jobs.cancel(stopped)
    journal.open_gate("edited")

    assert (jobs.wait(going_on, 60).status, jobs.get_run(going_on).version) == ("succeeded", 1)
    assert jobs.wait(stopped, 60).status == "cancelled"
    assert started()[2:] == ["after edited"]


def test_a_resumed_run_that_waits_does_not_stand_in_for_a_new_one(transactional_db):
    job = jobs.define("job", steps=[jobs.Shell("true"), jobs.Shell("false")])
    failed = jobs.run(job)
    work()
    jobs.run(job)
    assert jobs.resume(failed).status == "due"

    requested = jobs.run(job)

    assert (requested.pk != failed.pk, requested.step) == (True, 0)


def test_a_resumed_run_that_never_began_keeps_its_version_while_it_waits():
    job = jobs.define("job", steps=marks("old"))
    cancelled = jobs.run(job)
    jobs.cancel(cancelled)
    jobs.run(jobs.update(job, steps=marks("new")))

    jobs.resume(cancelled)
    work()

    assert started() == ["new", "old"]


def test_a_run_keeps_to_its_version_when_steps_are_dropped_directly():
    jobs.run(jobs.define("job", steps=marks("a", "b")))
    Job.objects.update(steps=[step.to_json() for step in marks("c")])

    work()

    assert started() == ["a", "b"]


def test_damaged_steps_fail_the_run_that_meets_them_and_no_other():
    job = jobs.define("job", steps=STEPS)
    sound, waiting = jobs.run(job), jobs.run(job)
    Job.objects.update(steps=[])
    service.review(0)

    work()

    assert [jobs.get_run(run).status for run in (sound, waiting)] == ["succeeded", "failed"]
    assert "steps are damaged" in jobs.run(job).error


@pytest.mark.once
def test_references_are_taken_as_text_and_refused_with_the_cause():
    job = jobs.define("job", steps=STEPS)
    run = jobs.run(f" {str(job.uuid).upper()} ")
    assert (jobs.get_run(str(run.pk)), jobs.statuses(Job.objects.all())) == (run, {job.pk: "due"})
    namesake = jobs.define(str(job.uuid), steps=STEPS)
    assert (jobs.get(str(job.uuid)), jobs.get(job.uuid)) == (namesake, job)

    for wrong in "last", None, True, 1.5, job:
        for action in jobs.get_run, jobs.wait, jobs.cancel, jobs.resume, partial(jobs.restore, job):
            with pytest.raises(InvalidInput, match="whole number"):
                action(wrong)
    for wrong in None, True, run:
        with pytest.raises(InvalidInput, match="its name, its id or its UUID"):
            jobs.get(wrong)
    with pytest.raises(InvalidInput, match="is not a duration"):
        jobs.wait(run, "soon")
    with pytest.raises(InvalidInput, match="trigger"):
        jobs.run(job, trigger="whim")


def test_the_end_of_a_run_reads_no_more_for_a_longer_backlog(clock, monkeypatch):
    read, from_db = [], JobRun.from_db
    counting = classmethod(lambda _, *row, **options: read.append(row) or from_db(*row, **options))
    monkeypatch.setattr(JobRun, "from_db", counting)

    def cost(name, slot):
        job = jobs.define(name, schedule="* * * * *", steps=STEPS, missed="all", queue=name)
        clock.fire_at(slot)
        read.clear()
        with round_trips() as queries:
            InlineWorker().run_claim(name)
        spent = len(queries), len(read)
        assert [run.status for run in job.runs.order_by("id")[:3]] == ["succeeded", "running", "due"]
        return spent

    (trips, rows), (more_trips, more_rows) = cost("short", "12:03"), cost("long", "13:30")
    assert more_rows == rows
    assert more_trips <= trips


def test_waiting_runs_start_as_far_as_there_is_room(clock):
    job = jobs.define("job", schedule="* * * * *", steps=STEPS, missed="all")
    clock.fire_at("12:06")
    jobs.update(job, max_parallel_runs=3)

    InlineWorker().run_claim("default")

    assert [run.status for run in job.runs.order_by("id")] == ["succeeded", *["running"] * 3, "due", "due"]


@pytest.mark.parametrize("fields", [(), ("name", "tenant")], ids=["whole", "in part"])
def test_a_row_is_loaded_as_django_would_load_it(clock, monkeypatch, fields):
    jobs.define("a", steps=[jobs.Call(fail)])

    def loaded():
        job = Job.objects.only(*fields).get()
        return vars(job) | {"_state": vars(job._state)}

    ours = loaded()
    monkeypatch.delattr(LoadedInBulk, "from_db")
    assert ours == loaded()
