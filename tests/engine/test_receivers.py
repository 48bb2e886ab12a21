"""A slow receiver delays other receivers, and nothing else."""

import signal

import pytest

from tasks_app.models import TaskRun, Worker
from tests.sample.attempts import once_on_a_thread
from tests.sample.basics import die, fail
from tests.sample.concurrent import threaded
from tests.support import journal
from tests.support.waiting import wait_until

SLOW_RECEIVER = {"BELFRY_TEST_SLOW_RECEIVER": 1}


def test_heartbeats_and_rescues_go_on_while_a_receiver_hears_of_a_crash(cluster):
    cluster.worker(concurrency=1, env={**SLOW_RECEIVER, "SCHEDULER_LOCK_TIMEOUT": 6})
    die.using(on_crash="fail").enqueue()
    journal.wait_for("receiving")
    last_seen = Worker.objects.get().last_seen

    wait_until(lambda: Worker.objects.get().last_seen > last_seen)
    die.enqueue(times=2).wait(60)

    assert not journal.entries("received")


def test_a_task_that_finishes_beside_a_busy_receiver_is_stored_and_so_outlives_a_crash(cluster):
    worker = cluster.worker(concurrency=1, env=SLOW_RECEIVER)
    threaded.enqueue(gate="never")
    once_on_a_thread.enqueue(fails=True)
    journal.wait_for("receiving")

    handle = once_on_a_thread.enqueue()
    handle.wait(60)
    worker.kill()

    assert handle.status == "succeeded"
    assert not journal.entries("received")


@pytest.mark.once
def test_a_worker_that_stops_lets_its_receivers_finish(cluster):
    worker = cluster.worker(concurrency=1, env=SLOW_RECEIVER)
    handles = fail.enqueue_many([{}] * 3)
    wait_until(lambda: TaskRun.objects.count() == 3)

    worker.signal(signal.SIGTERM)
    worker.wait_for_log("Warm shutdown")
    journal.open_gate("receiver")

    assert [entry.id for entry in journal.wait_for("received", 3)] == [handle.id for handle in handles]
