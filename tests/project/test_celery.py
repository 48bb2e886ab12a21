"""Celery's own features, on each broker."""

import pytest
from kombu.exceptions import OperationalError

from scheduler_project import celery_app
from tests.sample import plain_celery
from tests.support.waiting import wait_until


def test_a_worker_runs_tasks_answers_commands_and_reports_to_flower(cluster, tmp_path):
    plain_celery.touch.delay(str(tmp_path / "early"))
    flower = cluster.flower()
    worker = cluster.worker(args=["--task-events", "--max-tasks-per-child=10"])
    assert celery_app.control.ping([worker.name], timeout=30) == [{worker.name: {"ok": "pong"}}]
    wait_until(lambda: worker.name in flower.api.workers())
    wait_until(lambda: flower.api.get("/workers", json=1)["data"])  # From here on it misses no event.

    sent = [plain_celery.touch.delay(str(tmp_path / str(number))).id for number in range(30)]

    wait_until(lambda: flower.api.tasks(state="SUCCESS").keys() >= set(sent))
    wait_until(lambda: len(list(tmp_path.iterdir())) == 31)
    assert worker.stop() == 0
    assert "Traceback" not in worker.log
    wait_until(lambda: not worker.family())


@pytest.mark.postgres
def test_a_frozen_redis_hangs_no_publisher_and_a_worker_outlasts_a_restart(cluster, tmp_path):
    cluster.worker(concurrency=1)
    with celery_app.connection_for_write() as connection:
        cluster.redis.freeze()
        with pytest.raises(OperationalError, match="Timeout"):
            connection.ensure_connection(max_retries=0)

    cluster.redis.restart()
    plain_celery.touch.delay(str(tmp_path / "after"))

    assert wait_until((tmp_path / "after").exists)
