"""Celery's own features, on each broker."""

from scheduler_project import celery_app
from tests.sample import plain_celery
from tests.support.waiting import wait_until


def test_a_worker_runs_tasks_answers_commands_and_reports_to_flower(cluster, tmp_path):
    plain_celery.touch.delay(str(tmp_path / "early"))
    worker = cluster.worker(args=["--task-events", "--max-tasks-per-child=10"])
    flower = cluster.flower()
    assert celery_app.control.ping([worker.name], timeout=30) == [{worker.name: {"ok": "pong"}}]
    wait_until(lambda: worker.name in flower.api.workers())

    sent = [plain_celery.touch.delay(str(tmp_path / str(number))).id for number in range(30)]

    wait_until(lambda: flower.api.tasks(state="SUCCESS").keys() >= set(sent))
    assert len(list(tmp_path.iterdir())) == 31
    assert worker.stop() == 0
    assert "Traceback" not in worker.log
    wait_until(lambda: not worker.family())
