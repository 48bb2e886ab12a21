"""Stopping a worker in each of Celery's ways, and what it outlives."""

import os
import shutil
import signal

import pytest

from tasks_app.models import Beat, TaskRun, Worker
from tests.sample.basics import add, mark
from tests.sample.concurrent import share_claims
from tests.support import journal
from tests.support.silence import SilencingProxy
from tests.support.waiting import wait_until

IMPATIENT = {"SCHEDULER_LOCK_TIMEOUT": 1}


def statuses(handle):
    return list(TaskRun.objects.filter(task_id=handle.id).order_by("id").values_list("status", flat=True))


@pytest.mark.once
@pytest.mark.parametrize("whom", ["the worker", "its whole group"])
def test_after_sigterm_running_tasks_finish_once_and_no_other_starts(cluster, whom):
    worker = cluster.worker(concurrency=1)
    for task in share_claims, mark:
        task.enqueue().wait(60)
    journal.clear()
    handles = mark.enqueue_many([{}, {}, {"gate": "go"}, {}, {}])
    journal.wait_for("start", 3)

    (os.kill if whom == "the worker" else os.killpg)(worker.pid, signal.SIGTERM)
    wait_until(Worker.objects.filter(is_stopping=True).exists)
    journal.open_gate("go")
    worker.wait()

    assert [statuses(handle) for handle in handles] == [["succeeded"]] * 3 + [[], []]
    assert len(journal.entries("start")) == 3


@pytest.mark.once
def test_sigquit_stops_a_running_task_which_then_runs_again(cluster):
    worker = cluster.worker(concurrency=1)
    handle = mark.enqueue(gate="never")
    journal.wait_for("start")

    worker.signal(signal.SIGQUIT)
    worker.wait()

    assert statuses(handle) == ["lost"]
    assert handle.status.is_live


@pytest.mark.once
def test_no_number_of_deploys_fails_a_task(cluster):
    handle = mark.enqueue(gate="go")
    for deploy in range(1, 4):
        worker = cluster.worker(concurrency=1, env=IMPATIENT)
        journal.wait_for("start", deploy)
        worker.signal(signal.SIGTERM)
        wait_until(Worker.objects.filter(pid=worker.pid, is_stopping=True).exists)
        cluster.freeze_between_writes(worker)
        worker.kill()
    journal.open_gate("go")

    cluster.worker(concurrency=1, env=IMPATIENT)

    handle.wait(60)
    assert statuses(handle) == ["lost", "lost", "lost", "succeeded"]


@pytest.mark.once
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_worker_needs_no_temporary_file(cluster, tmp_path, start_method):
    worker = cluster.worker(
        concurrency=1, env={"TMPDIR": tmp_path, "CELERY_WORKER_POOL_START_METHOD": start_method}
    )
    pool_process = mark.enqueue().wait(60)

    shutil.rmtree(tmp_path)
    os.kill(pool_process, signal.SIGKILL)

    assert mark.enqueue().wait(60) != pool_process
    assert "upkeep process ended" not in worker.log


@pytest.mark.postgres
def test_worker_and_beat_get_over_connections_that_fall_silent(cluster):
    with SilencingProxy(cluster.postgres.port) as proxy:
        url = proxy.in_front_of(cluster.postgres.url)
        env = {"DATABASE_URL": url, "SCHEDULER_LOCK_TIMEOUT": 6}
        worker, beat = cluster.worker(concurrency=1, env=env), cluster.beat(env=env)
        assert add.enqueue(1).wait(60) == 1
        wait_until(Beat.objects.exists)

        proxy.silence()

        assert add.enqueue(2).wait(60) == 2
        for process in worker, beat:
            process.wait_for_log("The database has not answered")
            process.stop()
        assert not Beat.objects.exists()
