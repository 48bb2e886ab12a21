"""Tasks on real workers, when nothing breaks but the task."""

import time
from datetime import timedelta

import pytest
from django.db import transaction
from django.utils import timezone

from tasks_app import TaskCancelled, TaskFailed, WaitTimeout
from tasks_app.engine import queues
from tasks_app.exceptions import WrongState
from tasks_app.models import FutureTask, TaskRun, Worker, WorkerTask
from tests.sample import plain_celery
from tests.sample.basics import add, come_back, echo, echo_later, fail, mark
from tests.support import journal
from tests.support.waiting import wait_until, wait_while


def history(handle):
    return list(TaskRun.objects.filter(task_id=handle.id).order_by("id").values_list("status", "attempt"))


@pytest.mark.quick_on_sqlite
def test_results_come_back_as_they_were(cluster):
    cluster.worker(concurrency=1)
    value = {"z": [1, 2.0, None, True], "a": "nul \0 and ☃", "big": 2**70}
    later = echo_later.enqueue("soon")

    assert add.enqueue(1, b=2).wait(30) == 3
    assert list(echo.enqueue(value).wait(30).items()) == list(value.items())
    assert later.wait(30) == ["soon", later.id]
    run = later.run
    assert (run.type, run.data, run.status) == (echo_later.type, {"value": "soon"}, "succeeded")
    assert abs(run.started_at - run.create_time) < timedelta(seconds=30)
    assert run.worker.startswith("worker0@test/")


def test_many_tasks_run_once_each_and_leave_only_history(cluster):
    handles = mark.enqueue_many({"label": number} for number in range(3000))
    cluster.worker()
    cluster.worker()

    wait_until(lambda: not WorkerTask.objects.exists())

    assert sorted((entry.label, entry.id) for entry in journal.entries("start")) == [
        (number, handle.id) for number, handle in enumerate(handles)
    ]
    assert TaskRun.objects.filter(status="succeeded", final=True).count() == 3000


def test_higher_priority_goes_first_then_older(cluster):
    for label, priority in [("low", -1), ("first", 0), ("high", 9), ("second", 0)]:
        mark.using(priority=priority).enqueue(label)

    cluster.worker(concurrency=1)

    assert [entry.label for entry in journal.wait_for("end", 4)] == ["high", "first", "second", "low"]


@pytest.mark.quick_on_sqlite
def test_a_worker_serves_its_queues_and_never_another_hosts(cluster):
    cluster.worker(concurrency=1, queues="mail")
    other, foreign = add.using(queue="other").enqueue(1), add.using(queue="host.elsewhere").enqueue(1)
    assert add.using(queue="mail").enqueue(2).wait(30) == 2
    assert other.status == "waiting"
    assert not queues.is_served("other")

    cluster.worker(concurrency=1)

    assert other.wait(30) == 1
    assert foreign.status == "waiting"


@pytest.mark.quick_on_postgres
def test_a_paused_queue_keeps_its_tasks(cluster):
    queues.pause("default")
    held = add.enqueue(1)
    cluster.worker(concurrency=1)
    assert add.using(queue="other").enqueue(2).wait(30) == 2
    assert held.status == "waiting"

    queues.resume("default")

    assert held.wait(30) == 1


@pytest.mark.quick_on_postgres
def test_a_future_task_runs_once_and_not_early(cluster):
    cluster.worker(concurrency=1)
    cluster.worker(concurrency=1)
    with transaction.atomic():  # No worker sees it before its status has been read.
        enqueued_at = time.monotonic()
        handle = mark.using(run_after=timezone.now() + timedelta(seconds=1)).enqueue()
        status = handle.status

    handle.wait(30)

    [start] = journal.entries("start")
    assert (status, start.id) == ("scheduled", handle.id)
    assert start.at - enqueued_at >= 0.998


@pytest.mark.quick_on_postgres
def test_a_task_exists_only_if_its_transaction_commits(cluster):
    cluster.worker(concurrency=1)
    with transaction.atomic():
        undone = mark.enqueue("undone")
        with pytest.raises(WrongState, match="before the transaction"):
            undone.wait(30)
        transaction.set_rollback(True)
    with transaction.atomic():
        kept = mark.enqueue("kept")

    kept.wait(30)

    assert [entry.label for entry in journal.entries("start")] == ["kept"]


@pytest.mark.quick_on_postgres
def test_failures_are_retried_as_often_as_allowed(cluster):
    cluster.worker(concurrency=1)
    mended = fail.using(attempts=3).enqueue(until_attempt=3)
    hopeless = fail.using(attempts=2).enqueue("No luck.")

    assert mended.wait(30) == 3
    with pytest.raises(TaskFailed, match="ValueError: No luck"):
        hopeless.wait(30)
    assert history(mended) == [("failed", 1), ("failed", 2), ("succeeded", 3)]
    assert history(hopeless) == [("failed", 1), ("failed", 2)]
    assert "raise ValueError(message)" in hopeless.run.traceback
    assert "tasks_app" not in hopeless.run.traceback


def test_a_retry_waits_for_its_backoff_and_can_be_cancelled_meanwhile(cluster):
    cluster.worker(concurrency=1)
    handle = fail.using(attempts=2, backoff=100).enqueue()

    waiting = wait_until(FutureTask.objects.first)

    assert 95 < (waiting.execution_time - TaskRun.objects.get().finished_at).total_seconds() <= 126
    assert (waiting.id, waiting.attempt) == (handle.id, 2)
    assert handle.cancel()
    assert history(handle) == [("failed", 1), ("cancelled", 2)]


@pytest.mark.quick_on_sqlite
def test_a_task_can_ask_to_run_again_at_no_cost(cluster):
    cluster.worker(concurrency=1)
    handle = come_back.enqueue(0.2, times=2)

    assert handle.wait(30) == 3
    assert history(handle) == [("postponed", 1), ("postponed", 2), ("succeeded", 3)]


@pytest.mark.quick_on_sqlite
def test_a_timeout_stops_the_task_and_spares_the_process(cluster):
    cluster.worker(concurrency=1)
    handle = mark.using(timeout=0.3).enqueue(gate="never")

    with pytest.raises(TaskFailed, match=r"Timed out after 0\.3 s"):
        handle.wait(30)

    assert handle.run.status == "timed_out"
    assert mark.enqueue().wait(30) == journal.entries("start")[0].pid


def test_a_task_cancelled_before_any_worker_starts_never_runs(cluster):
    now, later = mark.enqueue("now"), mark.using(run_after=timedelta(0)).enqueue("later")
    assert (now.cancel(), later.cancel(), now.cancel()) == (True, True, False)

    cluster.worker()
    mark.enqueue("after").wait(30)

    assert [entry.label for entry in journal.entries("start")] == ["after"]
    assert (now.status, later.status) == ("cancelled", "cancelled")


def test_cancelling_a_running_task_interrupts_it_for_good(cluster):
    cluster.worker(concurrency=1)
    handle = mark.using(attempts=3).enqueue(gate="never")
    journal.wait_for("start")
    assert handle.status == "running"
    with pytest.raises(WaitTimeout):
        handle.wait(0)

    assert handle.cancel()

    with pytest.raises(TaskCancelled):
        handle.wait(30)
    assert history(handle) == [("cancelled", 1)]


def test_a_slow_task_holds_up_none_of_its_batch(cluster):
    cluster.worker()
    mark.enqueue_many({} for _ in range(200))[-1].wait(30)

    handles = mark.enqueue_many({"gate": "slow" if number == 100 else None} for number in range(500))

    wait_until(lambda: list(WorkerTask.objects.values_list("id", flat=True)) == [handles[100].id])
    journal.open_gate("slow")
    handles[100].wait(30)
    assert len(journal.entries("start")) == 700


@pytest.mark.quick_on_sqlite
def test_slow_tasks_spread_over_idle_processes(cluster):
    cluster.worker(concurrency=6)

    mark.enqueue_many({"gate": "never"} for _ in range(6))

    assert len({entry.pid for entry in journal.wait_for("start", 6)}) == 6


def test_ordinary_celery_tasks_get_their_turn(cluster, tmp_path):
    cluster.worker(concurrency=1)
    endless = come_back.enqueue_many({"seconds": 0, "times": 10**6} for _ in range(500))
    wait_until(TaskRun.objects.exists)

    plain_celery.touch.delay(str(tmp_path / "done"))

    wait_until((tmp_path / "done").exists)
    assert endless[0].status.is_live


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize("pool", ["prefork", "solo"])
def test_a_warm_shutdown_finishes_the_task_and_leaves_nothing(cluster, pool):
    worker = cluster.worker(concurrency=1, args=[f"--pool={pool}"])
    running = mark.enqueue(gate="shutdown")
    journal.wait_for("start")

    worker.popen.terminate()
    worker.wait_for_log("Warm shutdown")
    journal.open_gate("shutdown")

    assert worker.wait() == 0
    assert running.status == "succeeded"
    assert not Worker.objects.exists()
    wait_while(worker.family)
