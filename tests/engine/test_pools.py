"""Celery's options for its pool hold for tasks from the database."""

from collections import Counter

import pytest

from tasks_app import Task, TaskFailed
from tasks_app.models import TaskRun, WorkerTask
from tests.sample.basics import echo_later, mark
from tests.sample.concurrent import celery_at_gate, leak
from tests.support import journal
from tests.support.cluster import CELERY
from tests.support.waiting import wait_until


@pytest.mark.quick_on_sqlite
@pytest.mark.parametrize("least", [0, 1])
def test_the_autoscaler_grows_the_pool_for_waiting_tasks(cluster, least):
    cluster.worker(args=[f"--autoscale=4,{least}"])
    handles = mark.enqueue_many([{"gate": "go"}] * 6)

    journal.wait_for("start", 4)
    journal.open_gate("go")

    assert len({handle.wait(60) for handle in handles}) == 4


@pytest.mark.once
def test_a_process_is_replaced_after_so_many_tasks(cluster):
    cluster.worker(args=["--max-tasks-per-child=3"])

    processes = Counter(handle.wait(60) for handle in leak.enqueue_many([{}] * 12))

    assert max(processes.values()) == 3
    assert TaskRun.objects.count() == 12


@pytest.mark.once
def test_a_process_is_replaced_once_it_is_too_big(cluster):
    cluster.worker(concurrency=1, args=["--max-memory-per-child=250000"])

    processes = Counter(handle.wait(60) for handle in leak.enqueue_many([{"megabytes": 20}] * 20))

    assert 1 < max(processes.values()) <= 12


@pytest.mark.parametrize(
    "pool",
    [
        pytest.param("threads", marks=pytest.mark.quick_on_sqlite),
        pytest.param("gevent", marks=pytest.mark.quick_on_postgres),
    ],
)
def test_a_pool_without_processes_runs_tasks_itself(cluster, pool):
    worker = cluster.start(pool, [*CELERY, "worker", f"--pool={pool}", "--concurrency=3", "--without-mingle"])
    results = [celery_at_gate.delay("go") for _ in range(5)]
    journal.wait_for("start", 3)
    assert WorkerTask.objects.exclude(lock_token=None).count() == 3
    journal.open_gate("go")

    assert {result.get(timeout=60) for result in results} == {worker.pid}
    with pytest.raises(TaskFailed, match="Timed out"):
        mark.using(timeout=0.2).enqueue(gate="never").wait(60)
    if pool == "threads":
        assert echo_later.enqueue(1).wait(60)[0] == 1

    last = mark.enqueue(gate="last")
    wait_until(lambda: last.status == "running")
    worker.popen.terminate()
    worker.wait_for_log("Warm shutdown")
    journal.open_gate("last")
    worker.wait()
    assert last.status == "succeeded"


@pytest.mark.once
@pytest.mark.needs("celery>=5.7")
@pytest.mark.parametrize("env", [{"CELERY_WORKER_POOL_START_METHOD": "spawn"}, {"BELFRY_TEST_SPAWN": 1}])
def test_a_spawned_process_knows_the_workers_time_limit(cluster, env):
    cluster.worker(concurrency=1, args=["--time-limit=0.3"], env=env)

    with pytest.raises(TaskFailed, match=r"Timed out after 0\.3 s"):
        Task.named(celery_at_gate.name).enqueue("never").wait(60)
