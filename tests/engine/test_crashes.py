"""Tasks on real workers, when processes and servers fail."""

import os
import signal

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from tasks_app import TaskFailed
from tasks_app.models import TaskRun, WorkerTask
from tests.sample.basics import add, create_group, die, mark
from tests.support import journal
from tests.support.processes import is_running
from tests.support.waiting import wait_until, wait_while

# Only for a worker that takes over. Beside another that is at work, it would take a stall for a death.
IMPATIENT = {"SCHEDULER_LOCK_TIMEOUT": 2}


def statuses(handle):
    return list(TaskRun.objects.filter(task_id=handle.id).order_by("id").values_list("status", flat=True))


def test_a_crash_costs_no_attempt_but_ends_a_task_that_must_not_repeat(cluster):
    cluster.worker()
    handle = die.enqueue(times=2)

    handle.wait(60)

    assert statuses(handle) == ["lost", "lost", "succeeded"]
    assert handle.run.attempt == 1

    journal.clear()
    with pytest.raises(TaskFailed, match="may not be safe to repeat"):
        die.using(on_crash="fail", attempts=3).enqueue().wait(60)
    assert len(journal.entries("die")) == 1


@pytest.mark.quick_on_sqlite
def test_a_poison_task_fails_at_its_third_crash_and_spares_its_neighbours(cluster):
    cluster.worker()
    poison = die.enqueue()
    others = add.enqueue_many({"a": number} for number in range(50))

    with pytest.raises(TaskFailed, match=r"Worker lost.*3 times"):
        poison.wait(60)

    assert len(journal.entries("die")) == 3
    assert [handle.wait(60) for handle in others] == list(range(50))


def test_an_atomic_task_writes_exactly_once(cluster):
    cluster.worker()

    for then in "fail", "die":
        journal.clear()
        create_group.using(attempts=2).enqueue(then, then=then).wait(60)

        assert len(journal.entries("created")) == 2
        assert Group.objects.filter(name__startswith=then).count() == 1


@pytest.mark.quick_on_sqlite
def test_another_worker_takes_over_after_a_power_cut(cluster):
    first = cluster.worker(concurrency=1)
    handle = mark.enqueue(gate="second")
    journal.wait_for("start")

    first.kill()
    journal.open_gate("second")
    cluster.worker(concurrency=1, env=IMPATIENT)

    handle.wait(60)
    assert statuses(handle) == ["lost", "succeeded"]


@pytest.mark.quick_on_sqlite
def test_a_killed_main_process_takes_its_family_along_and_returns_its_task(cluster):
    worker = cluster.worker()
    handle = mark.enqueue(gate="never")
    journal.wait_for("start")

    worker.signal(signal.SIGKILL)

    wait_until(lambda: not worker.family())
    assert statuses(handle) == ["lost"]
    assert handle.status.is_live


@pytest.mark.quick_on_sqlite
def test_a_main_process_that_is_killed_as_its_pool_starts_leaves_no_process_behind(cluster):
    worker = cluster.worker(2, env={"BELFRY_TEST_SLOW_FORKS": 1, "BELFRY_TEST_SPAWN": None}, wait=False)
    upkeep, *pool = (entry.pid for entry in journal.wait_for("forked", 3))

    worker.signal(signal.SIGKILL)
    worker.wait()
    journal.open_gate(upkeep)
    wait_until(lambda: not is_running(upkeep))
    for pid in pool:
        journal.open_gate(pid)

    wait_while(worker.family)


@pytest.mark.quick_on_postgres
def test_the_late_result_of_a_frozen_worker_changes_nothing(cluster):
    frozen = cluster.worker(concurrency=1)
    handle = mark.enqueue(gate="late")
    journal.wait_for("start")
    cluster.freeze_between_writes(frozen)
    journal.open_gate("late")
    successor = cluster.worker(concurrency=1, env=IMPATIENT)
    result = handle.wait(60)
    successor.stop()

    frozen.thaw()

    assert add.enqueue(1).wait(60) == 1
    frozen.stop()
    assert statuses(handle) == ["lost", "succeeded"]
    assert handle.wait() == result == journal.entries("start")[1].pid


@pytest.mark.once
def test_a_dead_upkeep_is_replaced(cluster):
    worker = cluster.worker(concurrency=1)
    pool_pid = mark.enqueue().wait(60)
    (upkeep,) = [child.pid for child in worker.children() if child.pid != pool_pid]

    os.kill(upkeep, signal.SIGKILL)

    with pytest.raises(TaskFailed, match="Timed out"):
        mark.using(timeout=0.1).enqueue(gate="never").wait(60)
    assert not is_running(upkeep)


@pytest.mark.postgres
@pytest.mark.parametrize("outage", ["stop", "freeze"])
def test_enqueueing_needs_no_broker(cluster, outage):
    cluster.worker(concurrency=1)
    getattr(cluster.redis, outage)()

    handles = [add.enqueue(number) for number in range(20)]

    cluster.redis.start().thaw()
    assert [handle.wait(60) for handle in handles] == list(range(20))


@pytest.mark.postgres
def test_a_worker_that_waits_for_its_broker_outlives_its_pool_processes(cluster):
    cluster.redis.stop()
    worker = cluster.worker(wait=False)
    worker.wait_for_log("Cannot connect to")
    children = worker.children(recursive=False)
    for child in children:
        child.kill()
    wait_until(lambda: not any(is_running(child.pid) for child in children))

    cluster.redis.start()

    mark.enqueue_many([{"gate": "both"}] * 2)
    assert len({entry.pid for entry in journal.wait_for("start", 2)}) == 2


@pytest.mark.postgres
def test_a_worker_goes_on_after_redis_restarts_empty(cluster):
    cluster.worker()
    handles = mark.enqueue_many({"gate": "redis"} for _ in range(100))
    journal.wait_for("start", 2)
    for _ in range(3):
        cluster.redis.stop()
        cluster.redis.start()

    journal.open_gate("redis")

    wait_until(lambda: not WorkerTask.objects.exists())
    assert sorted(entry.id for entry in journal.entries("start")) == [handle.id for handle in handles]
    assert add.enqueue(1).wait(60) == 1


@pytest.mark.postgres
def test_a_task_outlasts_a_database_outage_longer_than_its_lock(cluster):
    workers = [cluster.worker(concurrency=1, env={"SCHEDULER_LOCK_TIMEOUT": 5}) for _ in range(2)]
    handle = mark.enqueue(gate="outage")
    journal.wait_for("start")
    cluster.postgres.stop()
    connection.close()
    journal.open_gate("outage")
    wait_until(lambda: any(each.log.count("trying again in 2.0 s") > 1 for each in workers))  # After 5.15 s.

    cluster.postgres.start()

    handle.wait(60)
    assert statuses(handle) == ["succeeded"]
    assert add.enqueue(1).wait(60) == 1
