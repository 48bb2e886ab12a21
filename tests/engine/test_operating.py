"""What operators do and meet: pausing, retrying, rolling deploys, and rings that are lost or doubled."""

import signal
import time
from datetime import timedelta

import pytest
from django.db.models import F

from tasks_app import LimitReached, jobs
from tasks_app.api.handles import TaskHandle
from tasks_app.engine import control, queues
from tasks_app.engine.rings import wakeups
from tasks_app.exceptions import WrongState
from tasks_app.models import FutureTask, Notification, TaskRun, WorkerTask
from tasks_app.testing import assert_enqueued, run_due
from tasks_app.worker import inline
from tests.sample.basics import add, fail, mark
from tests.support import journal
from tests.support.waiting import wait_until

DIE_RIGHT_AFTER_THE_COMMIT = """
import os, signal
import scheduler_project.setup
from django.db import transaction
from tests.sample.basics import mark

with transaction.atomic():
    transaction.on_commit(lambda: os.kill(os.getpid(), signal.SIGKILL))
    mark.enqueue("orphan")
"""
NEW_RELEASE = """
from tasks_app import task

@task(type="brand.new")
def new():
    return "known here"
"""


@pytest.mark.django_db
def test_a_paused_queue_holds_its_retries_and_no_place_of_a_limit():
    retrying = fail.using(attempts=2, backoff=60).enqueue(until_attempt=2)
    run_due()
    queues.pause("default")
    held = add.using(max_running=1).enqueue(1)
    add.using(max_running=1, queue="other").enqueue(2)

    assert [run.result for run in run_due(after=timedelta(hours=1))] == [2]

    queues.resume("default")
    run_due()
    assert (retrying.wait(), held.wait()) == (2, 1)


@pytest.mark.django_db
def test_a_failed_task_is_retried_from_its_record_once_and_as_it_was():
    handle = fail.using(name="n", queue="q", priority=5, attempts=2).enqueue("Again.")
    first, last = run_due(allow_failures=True)

    again = handle.retry()

    waiting = assert_enqueued(fail, "Again.")
    assert (waiting.id, waiting.name, waiting.queue, waiting.priority) == (again.id, "n", "q", 5)
    with pytest.raises(WrongState, match=f"already, as task {again.id}"):
        control.retry(last.pk)
    with pytest.raises(WrongState, match="not the last run"):
        control.retry(first.pk)
    assert [run.attempt for run in run_due(allow_failures=True)] == [1, 2]


@pytest.mark.django_db
def test_a_retry_respects_the_limit_and_can_be_asked_for_again():
    single = fail.using(maximum_parallel_instances=1)
    failed = single.enqueue()
    run_due(allow_failures=True)
    rival = single.enqueue()

    with pytest.raises(LimitReached):
        failed.retry()

    rival.cancel()
    assert failed.retry().status == "waiting"


@pytest.mark.django_db
def test_a_success_and_a_step_of_a_job_are_not_retried():
    add.enqueue(1)
    jobs.run(jobs.define("nightly", steps=[jobs.Call(fail)]))
    success, step = run_due(allow_failures=True)

    with pytest.raises(WrongState, match="failed or was cancelled"):
        control.retry(success.pk)
    with pytest.raises(WrongState, match="Resume that instead"):
        control.retry(step.pk)


@pytest.mark.django_db
def test_an_unknown_type_is_offered_again_for_ten_minutes_and_then_fails_on_record():
    handle = TaskHandle(WorkerTask.objects.create(type="gone.away", data={}).id)

    def offer_after(minutes):
        passed = timedelta(minutes=minutes)
        FutureTask.objects.update(
            execution_time=F("execution_time") - passed, unknown_since=F("unknown_since") - passed
        )
        inline.run_due()
        return handle.status

    assert [offer_after(minutes) for minutes in (0, 4, 4, 2)] == ["scheduled"] * 3 + ["failed"]
    assert TaskRun.objects.get().error == "No worker knew the task type 'gone.away' within 600 seconds."
    assert Notification.objects.count() == 1


@pytest.mark.once
def test_in_a_rolling_deploy_the_new_worker_gets_what_the_old_one_does_not_know(cluster, tmp_path):
    cluster.worker(concurrency=1)
    handle = TaskHandle(WorkerTask.objects.create(type="brand.new", data={}).id)
    wait_until(FutureTask.objects.exists)
    (tmp_path / "new_release.py").write_text(NEW_RELEASE)
    path = f"{cluster.environment()['PYTHONPATH']}:{tmp_path}"

    cluster.processes[0].stop()
    cluster.worker(concurrency=1, env={"PYTHONPATH": path, "SCHEDULER_IMPORTS": "new_release"})

    assert handle.wait(60) == "known here"
    assert TaskRun.objects.get().attempt == 1


@pytest.mark.quick_on_postgres
def test_a_task_runs_once_whether_it_is_rung_for_never_or_many_times(cluster):
    cluster.worker()

    assert cluster.python(DIE_RIGHT_AFTER_THE_COMMIT).returncode == -signal.SIGKILL
    journal.wait_for("end")

    enqueued_at = time.monotonic()
    handle = mark.using(run_after=timedelta(seconds=0.5)).enqueue("rung", gate="go")
    for stage in (1, 2):
        journal.wait_for("start", stage)
        for _ in range(5):
            wakeups.ring("default")
    assert add.enqueue(1).wait(60) == 1
    journal.open_gate("go")
    handle.wait(60)
    assert [entry.label for entry in journal.entries("start")] == ["orphan", "rung"]
    assert journal.entries("start")[1].at - enqueued_at >= 0.49
