"""A Redis broker that is down, full or slow."""

import sys
import time
from types import SimpleNamespace

import pytest
from celery import Celery

from tasks_app import conf
from tasks_app.models import Notification, TaskRun, WorkerTask
from tasks_app.operations.monitoring import absences, broker_health
from tasks_app.worker import lifecycle
from tests.sample.adopted import divide, double
from tests.sample.basics import add, mark
from tests.support import journal
from tests.support.cluster import CELERY, ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgres

CALLER = """
import sys, pathlib
import scheduler_project.setup
from celery import chord
from tests.sample.adopted import divide, double, total
from tests.support.waiting import wait_until

def meet(name):
    print(name, flush=True)
    wait_until(pathlib.Path(sys.argv[1], name).exists)

results = [double.delay(1)]
meet("up")
results += [double.delay(number) for number in (2, 3)]
results += [divide.delay(1, 0), chord([double.s(4), double.s(5) | double.s()], total.s())()]
del results[0]
meet("down")
print("results", [result.get(timeout=60, propagate=False) for result in results], flush=True)
"""


def test_each_kind_of_trouble_is_named(cluster):
    assert broker_health.problems() == []
    with cluster.redis.client() as client:
        assert client.keys("*probe*") == []
        client.config_set("maxmemory", 1)
        [full] = broker_health.problems()
        client.config_set("maxmemory", 0)
    cluster.redis.freeze()
    [slow] = broker_health.problems()
    cluster.redis.stop()
    [down] = broker_health.problems()

    assert full.startswith("The broker is full: ")
    assert slow.startswith("The broker is too slow")
    assert down.startswith("The broker cannot be reached: ")


def test_trouble_that_lasts_is_reported_once_and_so_is_its_end(cluster, monkeypatch):
    def texts():
        return [each.body for each in Notification.objects.order_by("id")]

    monkeypatch.setattr(absences, "_first_seen", {})
    cluster.redis.stop()
    absences.watch_broker()
    assert texts() == []
    absences._first_seen[absences.NO_BROKER][conf.host_name()] -= conf.LOCK_TIMEOUT.value
    absences.watch_broker()
    absences.watch_broker()
    cluster.redis.start()
    absences.watch_broker()

    down, back = texts()
    assert "The broker cannot be reached" in down
    assert "The broker works again." in back


@pytest.mark.parametrize("fault", ["stop", "freeze"])
def test_with_redis_for_results_too_calls_are_stored_and_run_while_it_is_down(cluster, tmp_path, fault):
    settings = "from tests.settings import *\nCELERY_RESULT_BACKEND = CELERY_BROKER_URL"
    (cluster.folder / "redis_results.py").write_text(settings)
    env = {"DJANGO_SETTINGS_MODULE": "redis_results", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}
    caller = cluster.start("caller", [sys.executable, "-c", CALLER, tmp_path], env)
    caller.wait_for_log("up")
    getattr(cluster.redis, fault)()
    (tmp_path / "up").touch()

    caller.wait_for_log("down")
    assert (WorkerTask.objects.count(), caller.log) == (6, "up\ndown\n")

    cluster.worker(env=env, wait=False)
    ended = TaskRun.objects.filter(type__in=[double.name, divide.name], status__in=["succeeded", "failed"])
    wait_until(lambda: ended.count() >= 4)
    assert [run.error for run in ended.filter(status="failed")] == ["ZeroDivisionError: division by zero"]

    cluster.redis.start().thaw()
    (tmp_path / "down").touch()
    caller.wait_for_log("results [4, 6, ZeroDivisionError('division by zero'), 28]")


def test_a_heartbeat_that_finds_the_broker_down_holds_up_no_task(cluster):
    cluster.worker(args=["--pool=solo", "--heartbeat-interval=1"])
    busy = mark.enqueue(gate="go")
    journal.wait_for("start")
    cluster.redis.stop()
    heartbeat_is_due = time.monotonic() + 1
    wait_until(lambda: time.monotonic() > heartbeat_is_due)
    journal.open_gate("go")
    busy.wait(30)

    assert [add.enqueue(number).wait(30) for number in range(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("namespace", "settings", "tries"),
    [
        ("CELERY", {}, None),
        ("CELERY", {"CELERY_BROKER_CONNECTION_MAX_RETRIES": 100}, 100),
        (None, {"BROKER_CONNECTION_MAX_RETRIES": 3}, 3),
        (None, {"broker_connection_max_retries": 3}, 3),
    ],
)
def test_a_worker_gives_up_on_its_broker_only_if_the_project_says_so(namespace, settings, tries):
    app = Celery(set_as_current=False, fixups=[])
    app.config_from_object(SimpleNamespace(**settings), namespace=namespace)

    lifecycle.wait_for_broker_for_ever(app)

    assert app.conf.broker_connection_max_retries == tries


@pytest.mark.parametrize("when", ["from the start", "later"])
def test_a_gevent_pool_runs_tasks_while_the_broker_is_down(cluster, when):
    if when == "from the start":
        cluster.redis.stop()
    worker = cluster.start(
        "gevent", [*CELERY, "worker", "--pool=gevent", "--without-mingle", "--loglevel=INFO"]
    )
    if when == "later":
        worker.wait_for_log(" ready.")
        cluster.redis.stop()
    worker.wait_for_log("Cannot connect to")

    assert [add.enqueue(number).wait(30) for number in range(10)] == [*range(10)]
