"""Many tasks in one process, each with all the guarantees."""

import asyncio
import sys
import time

import pytest
from django.db import connection, transaction

from tasks_app import InvalidInput, TaskCancelled, TaskFailed, jobs, resource
from tasks_app.models import TaskRun, Worker, WorkerTask
from tests.sample.basics import add, mark
from tests.sample.concurrent import (
    call_at_gate,
    coroutine,
    hog_the_gil,
    refuse_threads,
    shut_down,
    threaded,
    use_client,
    wait_for_child,
)
from tests.support import journal
from tests.support.waiting import wait_until

BOTH = pytest.mark.parametrize("task", [coroutine, threaded], ids=["coroutine", "thread"])
IMPATIENT = {"SCHEDULER_STOP_GRACE": 0.3}


def most_at_once():
    running = most = 0
    for entry in journal.entries():
        running += {"start": 1, "end": -1}.get(entry.event, 0)
        most = max(most, running)
    return most


def statuses(handle):
    return list(TaskRun.objects.filter(task_id=handle.id).order_by("id").values_list("status", flat=True))


def shell_at_gate(gate):
    code = f"from tests.support import journal; journal.note('shell'); journal.wait_at({gate!r})"
    step = jobs.Shell(f'{sys.executable} -c "{code}"')
    return step.as_task().enqueue_data(step.data)


def test_a_process_runs_as_many_at_once_as_it_has_runners(cluster):
    cluster.worker(concurrency=1)
    chosen, not_to_be_repeated = coroutine.using(per_process=3), coroutine.using(on_crash="fail")

    for task, runners in (coroutine, 20), (threaded, 5), (chosen, 3), (not_to_be_repeated, 1):
        journal.clear()
        handles = task.enqueue_many([{"gate": "go"}] * (runners + 10))
        journal.wait_for("start", runners)
        assert WorkerTask.objects.exclude(lock_token=None).count() == runners

        journal.open_gate("go")

        assert [handle.wait(60) for handle in handles] == [handle.id for handle in handles]
        assert most_at_once() == runners


def test_a_limit_holds_over_all_runners(cluster):
    cluster.worker()

    for task in coroutine, threaded:
        journal.clear()
        handles = task.using(max_running=3).enqueue_many([{"gate": "go"}] * 12)
        journal.wait_for("start", 3)
        journal.open_gate("go")

        for handle in handles:
            handle.wait(60)
        assert most_at_once() == 3, task.type


@pytest.mark.quick_on_sqlite
@BOTH
def test_a_timeout_or_a_cancel_fails_no_neighbour(cluster, task):
    cluster.worker(concurrency=1)
    neighbour, cancelled = task.enqueue(gate="go"), task.enqueue(gate="never")
    journal.wait_for("start", 2)
    late = task.using(timeout=0.3).enqueue(gate="never")
    cancelled.cancel()

    with pytest.raises(TaskFailed, match="Timed out"):
        late.wait(60)
    with pytest.raises(TaskCancelled):
        cancelled.wait(60)
    journal.open_gate("go")

    neighbour.wait(60)
    assert statuses(neighbour) == ["succeeded"]
    assert len({entry.pid for entry in journal.entries()}) == 1


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize("timeout", [None, 3], ids=["cancelled", "timed out"])
def test_a_stuck_thread_keeps_its_lock_until_its_neighbours_have_ended(cluster, timeout):
    worker = cluster.worker(concurrency=1, env=IMPATIENT)
    neighbour = threaded.using(on_crash="fail").enqueue(gate="go")
    stuck = threaded.using(timeout=timeout).enqueue(stuck=True)
    journal.wait_for("start", 2)
    journal.wait_for("stuck")
    if not timeout:
        stuck.cancel()
    worker.wait_for_log(f"Task {stuck.id} has not stopped")
    following = threaded.enqueue()
    assert (stuck.status, neighbour.status) == ("running", "running")

    journal.open_gate("go")

    following.wait(60)
    with pytest.raises(TaskFailed, match="Timed out") if timeout else pytest.raises(TaskCancelled):
        stuck.wait(60)
    assert statuses(neighbour) == ["succeeded"]
    first, _, last = journal.entries("start")
    assert last.pid != first.pid


@pytest.mark.once
def test_a_task_that_holds_the_gil_is_killed_when_its_time_is_up(cluster):
    cluster.worker(concurrency=1, env=IMPATIENT)

    with pytest.raises(TaskFailed, match="Timed out"):
        hog_the_gil.using(timeout=0.1).enqueue().wait(60)


@pytest.mark.once
def test_a_coroutine_that_blocks_the_loop_is_named_and_times_no_neighbour_out(cluster):
    worker = cluster.worker(concurrency=1)
    with transaction.atomic():
        neighbour, blocker = coroutine.using(timeout=5).enqueue(gate="go"), coroutine.enqueue(blocks_at="go")
    worker.wait_for_log(f"Task {coroutine.type} #{blocker.id} blocks the event loop")
    time_would_be_up = journal.entries("start")[0].at + 5.5
    wait_until(lambda: time.monotonic() > time_would_be_up)

    journal.open_gate("go")

    assert [handle.wait(60) for handle in (neighbour, blocker)] == [neighbour.id, blocker.id]


@pytest.mark.quick_on_postgres
def test_a_crash_among_coroutines_is_laid_at_the_right_door(cluster):
    cluster.worker(concurrency=1)
    innocent = coroutine.enqueue_many([{"gate": "go"}] * 3)
    journal.wait_for("start", 3)
    poison = coroutine.enqueue(dies=True)
    wait_until(lambda: statuses(poison))
    journal.open_gate("go")

    with pytest.raises(TaskFailed, match="3 times"):
        poison.wait(60)
    for handle in innocent:
        handle.wait(60)
        assert statuses(handle) == ["lost", "succeeded"]


@pytest.mark.once
def test_a_plain_function_runs_alone_but_for_shell_steps(cluster, monkeypatch):
    cluster.worker(concurrency=1, env={"SCHEDULER_SHELL_PASS_ENV": "SCHEDULER_HOME,PYTHONPATH"})
    shells = [shell_at_gate("shell") for _ in range(3)]
    journal.wait_for("shell", 3)
    assert add.using(queue="other").enqueue(1).wait(60) == 1

    waiting = coroutine.enqueue(gate="go")
    journal.wait_for("start")
    plain = mark.enqueue()
    coroutine.enqueue()
    journal.open_gate("go")
    plain.wait(60)
    journal.open_gate("shell")

    for handle in waiting, *shells:
        handle.wait(60)
    order = [(entry.event, entry.id) for entry in journal.entries() if entry.event != "shell"]
    at = order.index(("start", plain.id))
    assert order[at + 1] == ("end", plain.id)
    assert order.index(("end", waiting.id)) < at


@pytest.mark.quick_on_sqlite
@BOTH
def test_a_worker_that_stops_lets_its_runners_finish_and_starts_no_more(cluster, task):
    worker = cluster.worker(concurrency=1)
    handles = task.using(per_process=2).enqueue_many([{"gate": "go"}] * 4)
    journal.wait_for("start", 2)
    worker.popen.terminate()
    wait_until(Worker.objects.filter(is_stopping=True).exists)
    journal.open_gate("go")

    worker.wait()

    assert [handle.status for handle in handles] == ["succeeded", "succeeded", "waiting", "waiting"]


@pytest.mark.once
def test_a_resource_outlives_its_tasks_and_is_closed_with_the_process(cluster):
    worker = cluster.worker(concurrency=1)
    together = [handle.wait(60) for handle in use_client.enqueue_many([{}] * 5)]

    assert {*together} == {use_client.using(atomic=True).enqueue().wait(60)}
    worker.stop()
    assert [entry.event for entry in journal.entries()] == ["opened", "closed"]


def test_a_resource_that_cannot_open_is_tried_again():
    tries = iter([ConnectionError("Not yet."), None])

    @resource
    async def flaky():
        if error := next(tries):
            raise error
        yield "open"

    async def ask_twice():
        with pytest.raises(ConnectionError):
            await flaky()
        return await flaky()

    assert asyncio.run(ask_twice()) == "open"
    with pytest.raises(InvalidInput, match="yields once"):
        resource(lambda: None)


@pytest.mark.once
def test_a_task_that_waits_for_another_on_a_full_worker_says_so(cluster):
    worker = cluster.worker(concurrency=1)
    parent = wait_for_child.enqueue()

    worker.wait_for_log(f"Task {wait_for_child.type} #{parent.id} waits for task {parent.id + 1}")
    assert "has not started" in wait_until(lambda: WorkerTask.objects.get(id=parent.id).output)

    cluster.worker(concurrency=1)
    assert parent.wait(60) == parent.id + 1


@pytest.mark.postgres
def test_a_process_with_a_long_task_takes_work_again_after_its_connections_were_cut(cluster):
    cluster.worker(concurrency=1)
    long = coroutine.enqueue(gate="go")
    journal.wait_for("start")

    cluster.postgres.cut_connections()
    connection.close()

    assert coroutine.enqueue().wait(60)
    assert long.status == "running"


@pytest.mark.once
def test_a_coroutine_that_is_stuck_on_an_orm_thread_does_not_keep_others_waiting_for_ever(cluster):
    cluster.worker(concurrency=1, env=IMPATIENT | {"SCHEDULER_ASYNC_ORM_THREADS": 1})
    neighbour, stuck = call_at_gate.enqueue(None, after="go"), call_at_gate.enqueue("never")
    journal.wait_for("called")
    journal.open_gate("go")
    stuck.cancel()

    neighbour.wait(60)

    assert (statuses(stuck), statuses(neighbour)) == (["cancelled"], ["lost", "succeeded"])


@pytest.mark.once
def test_a_task_that_gets_no_thread_waits_and_harms_no_neighbour(cluster):
    worker = cluster.worker(concurrency=1)
    neighbour = refuse_threads.enqueue()
    journal.wait_for("refusing")
    refused = threaded.using(on_crash="fail").enqueue()
    worker.wait_for_log(f"Task {refused.id} has to wait for a thread")

    journal.open_gate("threads")
    refused.wait(60)
    journal.open_gate("go")
    neighbour.wait(60)

    assert statuses(neighbour) == statuses(refused) == ["succeeded"]


@pytest.mark.once
def test_a_thread_that_asks_for_a_shutdown_fails_and_frees_its_runner(cluster):
    cluster.worker(concurrency=1)

    with pytest.raises(TaskFailed, match="WorkerShutdown"):
        shut_down.enqueue().wait(60)
