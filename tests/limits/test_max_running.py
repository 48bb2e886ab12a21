"""`max_running`, which makes tasks take turns, on real workers. The tasks' own notes are the judge."""

import os
import signal
from itertools import accumulate

import pytest
from django.db import transaction

from tasks_app.api.handles import TaskHandle
from tasks_app.models import TaskRun, WorkerTask
from tests.sample.basics import add
from tests.sample.unruly import hold
from tests.support import journal
from tests.support.waiting import wait_until

single = hold.using(max_running=1)


def most_at_once(name=None):
    steps = [1 if entry.event == "start" else -1 for entry in journal.entries() if name in (None, entry.name)]
    return max(accumulate(steps))


def statuses(handle):
    return list(TaskRun.objects.filter(task_id=handle.id).order_by("id").values_list("status", flat=True))


def wait_for_successes(count):
    wait_until(lambda: TaskRun.objects.filter(status="succeeded").count() == count, timeout=150)


def test_500_tasks_on_8_processes_run_three_at_once_while_holders_are_killed(cluster):
    for _ in range(2):
        cluster.worker(concurrency=4)
    hold.using(max_running=3).enqueue_many(
        {"gate": "go" if number < 10 else None, "die": number in (300, 301, 400)} for number in range(500)
    )
    victim = journal.wait_for("start", 3)[0]
    assert add.enqueue(1).wait(60) == 1  # Others pass those that wait.

    journal.note("end", name=None)
    os.kill(victim.pid, signal.SIGKILL)
    journal.wait_for("start", 4)
    journal.open_gate("go")

    wait_for_successes(501)
    assert most_at_once() == 3
    # Quick tasks share a claim, and so a crash.
    assert 504 <= len(journal.entries("start")) <= 500 + TaskRun.objects.filter(status="lost").count()


@pytest.mark.quick_on_postgres
def test_each_name_has_its_own_places_across_queues_and_a_cancel_frees_one(cluster):
    cluster.worker(concurrency=3)
    for name in "ab":
        single.using(name=name).enqueue(gate="go")
    first = journal.wait_for("start", 2)[0]
    for name in "ab":
        for queue in ("default", "other"):
            single.using(name=name, queue=queue).enqueue_many([{"gate": "go"}] * 5)
    wait_until(lambda: WorkerTask.objects.filter(parked=True).count() == 20)

    journal.note("end", name=first.name)
    TaskHandle(first.id).cancel()

    assert journal.wait_for("start", 3)[2].name == first.name
    journal.open_gate("go")
    wait_for_successes(21)
    assert (most_at_once("a"), most_at_once("b"), most_at_once()) == (1, 1, 2)


@pytest.mark.postgres
def test_a_callers_open_transaction_stalls_no_worker(cluster):
    """SQLite has one writer at a time, whatever Belfry does."""
    limited = hold.using(name="shared", maximum_parallel_instances=10, max_running=1)
    handles = limited.enqueue_many([{}] * 6)

    with transaction.atomic():
        late = limited.enqueue()
        handles[5].cancel()
        cluster.worker()
        wait_for_successes(5)

    late.wait(60)
    assert (len(journal.entries("start")), most_at_once()) == (6, 1)


@pytest.mark.quick_on_sqlite
def test_a_place_outlives_neither_its_killed_holder_nor_the_first_sweeper(cluster):
    worker = cluster.worker(concurrency=1)
    handles = hold.using(maximum_parallel_instances=2, max_running=1).enqueue_many([{"gate": "go"}, {}])
    (holder,) = journal.wait_for("start")
    (sweeper,) = [child for child in worker.children() if child.pid != holder.pid]

    with transaction.atomic():  # So that the sweeper is not frozen with SQLite's write lock in hand.
        sweeper.suspend()
    os.kill(holder.pid, signal.SIGKILL)
    sweeper.kill()
    journal.open_gate("go")

    wait_for_successes(2)
    assert [statuses(handle) for handle in handles] == [["lost", "succeeded"], ["succeeded"]]


@pytest.mark.postgres
def test_a_task_that_holds_the_gil_for_three_lock_timeouts_keeps_its_place(cluster):
    lock_timeout = 5  # With less, a stall of upkeep itself would cost the lock.
    for _ in range(2):
        cluster.worker(concurrency=1, env={"SCHEDULER_LOCK_TIMEOUT": lock_timeout})

    handles = single.enqueue_many([{"gil_seconds": 3 * lock_timeout}, {}])

    wait_for_successes(2)
    assert [statuses(handle) for handle in handles] == [["succeeded"], ["succeeded"]]
    assert handles[0].run.duration >= 3 * lock_timeout
    assert most_at_once() == 1


@pytest.mark.quick_on_postgres
def test_the_late_result_of_a_frozen_holder_frees_nothing(cluster):
    frozen = cluster.worker(concurrency=1, queues="default,frozen")
    first = single.enqueue(gate="own")
    (original,) = journal.wait_for("start")
    cluster.freeze_between_writes(frozen)
    cluster.worker(queues="default", env={"SCHEDULER_LOCK_TIMEOUT": 2})
    successor = journal.wait_for("start", 2)[1]
    second = single.enqueue()
    wait_until(WorkerTask.objects.filter(parked=True).exists)

    journal.open_gate(original.pid)
    frozen.thaw()

    add.using(queue="frozen").enqueue(1).wait(60)
    assert (first.status, second.status, statuses(first)) == ("running", "waiting", ["lost"])
    journal.open_gate(successor.pid)
    assert first.wait(60) == successor.pid
    second.wait(60)
