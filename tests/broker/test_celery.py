"""Celery's own commands and features, with nothing but the database."""

import json
import shutil
from pathlib import Path

import pytest
from celery import Celery
from kombu import Connection, Producer

from tasks_app.models import TaskRun
from tests.sample import plain_celery
from tests.sample.adopted import double
from tests.support.cluster import CELERY
from tests.support.servers import PgBouncer
from tests.support.waiting import wait_until

NO_BROKER = {"CELERY_BROKER_URL": "belfry://"}
CALLS = """
import scheduler_project.setup
from celery import chord
from tests.sample.adopted import double, total
print(chord([double.s(1) | double.s(), double.s(2).set(durable=False)], total.s())().get(timeout=60))
"""


@pytest.fixture
def app(monkeypatch):
    """It knows no task, so what it sends goes through the transport."""
    monkeypatch.setenv("CELERY_BROKER_URL", "belfry://")
    with Celery(set_as_current=False, fixups=[]) as app:
        yield app


def check_everything(cluster, env):
    flower = cluster.flower(env)
    worker = cluster.worker(args=["--task-events", "--max-tasks-per-child=2"], env=env)
    ping = cluster.run([*CELERY, "inspect", "ping", "--json", "-t", 30, "-d", worker.name], env=env)
    assert json.loads(ping.stdout) == {worker.name: {"ok": "pong"}}
    wait_until(lambda: worker.name in flower.api.workers())

    assert cluster.python(CALLS, env).stdout == "8\n"

    wait_until(lambda: len(flower.api.tasks(state="SUCCESS", taskname=double.name)) == 3, 20)
    assert TaskRun.objects.filter(type=double.name).count() == 2  # The third came as a message.
    flower.api.post(f"/api/worker/shutdown/{worker.name}")
    assert worker.wait() == 0
    assert "Traceback" not in worker.log + flower.log


def test_canvases_remote_control_events_and_flower(cluster):
    check_everything(cluster, NO_BROKER)


@pytest.mark.postgres
def test_the_same_behind_pgbouncer(cluster):
    with PgBouncer(cluster.postgres) as bouncer:
        check_everything(cluster, NO_BROKER | {"DATABASE_URL": bouncer.url})
        cluster.close()


@pytest.mark.parametrize("pool", ["prefork", "solo", "gevent"])
def test_a_late_acknowledged_call_outlives_its_worker(cluster, app, tmp_path, pool):
    log, gate = tmp_path / "log", tmp_path / "gate"
    command = [*CELERY, "worker", "--concurrency=1", f"--pool={pool}"]
    first = cluster.start("worker", command, env={"SCHEDULER_LOCK_TIMEOUT": 3})
    app.send_task(plain_celery.note_start_then_wait.name, [str(log), str(gate)])
    wait_until(lambda: log.exists() and log.read_text())
    first.kill()
    gate.touch()

    cluster.worker(concurrency=1)

    assert wait_until(lambda: log.read_text() == "started\nstarted\n")


def test_before_migrate_a_call_raises(cluster, tmp_path):
    call = "import scheduler_project.setup; from tests.sample.adopted import double; double.delay(1)"
    ended = cluster.python(call, NO_BROKER | {"DATABASE_URL": f"sqlite:///{tmp_path}/empty"})
    assert "OperationalError: no such table: tasks_app_brokermessage" in ended.stderr


@pytest.mark.once
def test_a_worker_sends_on_what_the_file_broker_of_0_2_held(cluster, backend, app, tmp_path):
    def leave_message(folder, path):
        with Connection("memory://") as connection:
            app.send_task(plain_celery.touch.name, [str(path)], producer=Producer(connection))
            message = connection.default_channel.basic_get("celery", no_ack=True).serializable()
        (backend.home / folder).mkdir(parents=True, exist_ok=True)
        (draft := backend.home / "broker/draft").write_text(json.dumps(message))
        draft.rename(Path(backend.home, folder, f"00000000000000000001-{path.name}"))

    leave_message("broker/shared/queues/celery.d", tmp_path / "waiting")
    leave_message("broker/inboxes/dead/taken/celery.d", tmp_path / "taken")
    (backend.home / "broker/shared/queues/celery.d/00000000000000000000-damaged").touch()

    cluster.worker(concurrency=1)

    wait_until(lambda: {path.name for path in tmp_path.iterdir()} == {"waiting", "taken"})

    leave_message("broker/shared/queues/celery.d", tmp_path / "late")  # As a web process of 0.2 still would.
    wait_until((tmp_path / "late").exists)
    wait_until(lambda: not any(backend.home.glob("broker/**/0*")))
    shutil.rmtree(backend.home / "broker")
