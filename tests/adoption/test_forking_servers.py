"""A call that is made while the project loads leaves nothing for a server's forks to inherit."""

import sys

import pytest

from tasks_app.models import WorkerTask
from tests.support.cluster import ROOT

SETTINGS = """
from tests.settings import *
CELERY_TASK_SEND_SENT_EVENT = True
"""
VARIANTS = {
    "plain": "",
    "pool": 'DATABASES["default"].update(CONN_MAX_AGE=0, OPTIONS={"pool": True})',
    "redis results": "CELERY_RESULT_BACKEND = CELERY_BROKER_URL",
    "no broker": 'import os; os.environ["CELERY_BROKER_URL"] = "belfry://"',
}
WSGI = """
import asyncio
import scheduler_project.setup
from celery import group
from tasks_app import jobs
from tasks_app.workflows import Workflow
from tests.sample.adopted import double
from tests.sample.basics import add

def warm(options):
    pass

async def from_a_coroutine():
    double.delay(2)

double.delay(1)
asyncio.run(from_a_coroutine())
group(double.s(3), double.s(4))()
add.enqueue(1)
add.enqueue_many([{"a": 1}])
warming = Workflow("warming", [warm])
warming.start()
warming.start_many([{}])
jobs.run(jobs.define("warm", steps=[jobs.Shell("true")]))
"""
SERVER = """
import gc, threading, psutil
import site_wsgi
gc.collect()
this = psutil.Process()
sockets = [each for each in psutil.net_connections() if each.pid == this.pid]
print([thread.name for thread in threading.enumerate()], sockets)
print([file.path for file in this.open_files() if "sqlite" in file.path])
"""


@pytest.mark.parametrize(
    "variant",
    [
        "plain",
        pytest.param("pool", marks=[pytest.mark.postgres, pytest.mark.needs("psycopg")]),
        pytest.param("redis results", marks=pytest.mark.postgres),
        pytest.param("no broker", marks=pytest.mark.postgres),
    ],
)
def test_no_thread_socket_or_session_is_left(cluster, variant):
    (cluster.folder / "site_settings.py").write_text(SETTINGS + VARIANTS[variant])
    (cluster.folder / "site_wsgi.py").write_text(WSGI)
    env = {"DJANGO_SETTINGS_MODULE": "site_settings", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}

    server = cluster.python(SERVER, env, fresh=True)

    assert (server.stderr, server.stdout) == ("", "['MainThread'] []\n[]\n")
    assert WorkerTask.objects.count() == 9


FACTORY = """
import threading, psutil

def create_app():
    import scheduler_project.setup
    from tests.sample.adopted import double
    double.delay(1)
    this = psutil.Process()
    sockets = [each.raddr for each in psutil.net_connections() if each.pid == this.pid and each.raddr]
    files = [file.path for file in this.open_files() if "sqlite" in file.path]
    print("Left open:", sockets + files, threading.active_count(), flush=True)
    return print
"""


def test_nothing_is_left_by_an_app_factory_that_gunicorn_calls(cluster):
    (cluster.folder / "site_factory.py").write_text(FACTORY)
    options = ["--preload", "--check-config", "site_factory:create_app()"]

    server = cluster.run(
        [sys.executable, "-m", "gunicorn", *options],
        env={"PYTHONPATH": f"{ROOT}:{cluster.folder}"},
        fresh=True,
    )

    assert server.stdout == "Left open: [] 1\n"
    assert WorkerTask.objects.count() == 1
