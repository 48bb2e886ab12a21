"""A caller's open transaction that holds a job keeps no worker and no beat waiting."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from tasks_app import jobs
from tasks_app.engine.heartbeat import Heartbeat
from tasks_app.engine.settling import pending_endings
from tasks_app.jobs.scheduling import service
from tasks_app.models import Beat, Notification, PendingEnding, TaskRun, WorkerTask
from tasks_app.schedules import Autorun
from tests.sample.basics import add, mark
from tests.sample.resumable import fail_once
from tests.support import journal
from tests.support.jobs import STEPS, history, marks, work
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


def elsewhere(*actions):
    """Do these on another connection, which must not wait for this one."""

    def act():
        try:
            for action in actions:
                action()
        finally:
            connection.close()

    pool = ThreadPoolExecutor(1)
    pool.submit(act).result(timeout=30)
    pool.shutdown()


@pytest.mark.parametrize("hold", [jobs.run, lambda job: jobs.update(job, steps=STEPS), jobs.delete])
def test_only_the_job_s_own_next_step_waits_for_the_commit(clock, hold):
    held = jobs.define("held", schedule="* * * * *", steps=marks("a", "b"), on_crash="rerun")
    other = jobs.define("other", schedule="* * * * *", steps=STEPS)
    run, plain = jobs.run(held), add.enqueue(1)

    with transaction.atomic():
        hold(held)
        elsewhere(lambda: clock.fire_at("12:01"), work, pending_endings.redeliver, lambda: service.review(0))
        assert (plain.status, history(other)) == ("succeeded", ["12:01 succeeded"])
        assert (jobs.get_run(run).status, run.step_runs.count()) == ("running", 1)
    pending_endings.redeliver()
    work()

    assert (jobs.get_run(run).status, run.step_runs.count()) == ("succeeded", 2)
    assert not PendingEnding.objects.exists()


def test_a_failure_and_a_recovery_meanwhile_are_reported_and_counted(settings):
    settings.SCHEDULER_JOB_FAILURE_EMAIL_TO = ["ops@example.com"]
    job = jobs.define("job", steps=[jobs.Call(fail_once)])

    for count, ending in enumerate(["failed", "succeeded"], start=1):
        run = jobs.run(job)
        with transaction.atomic():
            jobs.update(job, description="Rolled back.")
            elsewhere(work)
            transaction.set_rollback(True)
        pending_endings.redeliver()

        ended, job = jobs.get_run(run), jobs.get(job)
        assert (ended.status, job.last_status, job.run_count) == (ending, ending, count)
        assert (ended.error, ended.duration) == run.step_runs.values_list("error", "duration").get()
    assert [each.kind for each in Notification.objects.order_by("id")] == ["failure", "recovery"]


def test_a_stored_ending_that_cannot_be_taken_up_fails_its_run_and_stops_no_other(monkeypatch):
    monkeypatch.setattr(pending_endings, "FAULTS_BEFORE_REPORT", 1)
    broken, sound = (jobs.run(jobs.define(name, steps=STEPS)) for name in ("broken", "sound"))
    with transaction.atomic():
        for run in broken, sound:
            jobs.update(run.job, description="Second.")
        elsewhere(work)
    broken.definition.delete()

    pending_endings.redeliver()
    service.review(0)

    assert [jobs.get_run(run).status for run in (broken, sound)] == ["failed", "succeeded"]
    assert "Version 1 of the job is gone" in jobs.get_run(broken).error
    assert Notification.objects.get().kind == "failure"


def test_a_run_whose_ending_is_stored_overlaps_no_slot(clock):
    job = jobs.define("job", schedule="* * * * *", steps=STEPS, overlap="skip")
    clock.fire_at("12:01")
    with transaction.atomic():
        jobs.update(job, description="Second.")
        elsewhere(work)

    clock.fire_at("12:02")

    assert history(job) == ["12:01 succeeded", "12:02 running"]


@pytest.mark.parametrize(
    ("hold", "ending"), [(lambda job: jobs.update(job, priority=1), "succeeded"), (jobs.delete, "skipped")]
)
def test_a_beat_starts_while_an_autorun_job_is_held_which_runs_after_the_commit(hold, ending):
    held, other = (jobs.define(name, schedule=Autorun(), steps=STEPS) for name in ("held", "other"))
    beat = Beat(id="beat", host="east", pid=1)

    with transaction.atomic():
        hold(held)
        elsewhere(lambda: service.sign_on(beat, Heartbeat(beat)), lambda: service.review(0), work)
        assert (held.runs.get().status, other.runs.get().status) == ("due", "succeeded")
    service.review(0)
    work()

    assert (held.runs.get().status, held.runs.get().trigger) == (ending, "autorun")


def test_a_worker_goes_on_and_a_cancel_holds_however_late_it_commits(cluster):
    run = jobs.run(jobs.define("job", steps=[jobs.Call(mark, gate="go"), *marks("never")]))
    plain = add.using(priority=-1).enqueue(1)
    cluster.worker(concurrency=1)
    journal.wait_for("start")

    with transaction.atomic():
        jobs.cancel(run)
        journal.open_gate("go")
        wait_until(lambda: plain.status == "succeeded")

    assert jobs.wait(run, 60).status == "cancelled"
    assert (TaskRun.objects.count(), WorkerTask.objects.count()) == (2, 0)
