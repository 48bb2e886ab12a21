"""A worker in a project that has turned on Django's own pool of connections."""

import re
from datetime import timedelta

import pytest

from tests.sample.basics import echo
from tests.support.cluster import CELERY, ROOT

SETTINGS = """
from tests.settings import *
DATABASES["default"].update(CONN_MAX_AGE=0, OPTIONS={"pool": True})
"""


@pytest.mark.postgres
@pytest.mark.needs("psycopg")
def test_upkeep_and_pool_processes_have_connections_of_their_own(cluster):
    (cluster.folder / "pooled.py").write_text(SETTINGS)
    worker = cluster.worker(
        env={"DJANGO_SETTINGS_MODULE": "pooled", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}
    )
    moved_by_upkeep = echo.using(run_after=timedelta(milliseconds=1)).enqueue("later")
    assert moved_by_upkeep.wait(30) == "later"
    assert "Cannot use the database" not in worker.log


GREENLET = """
import gevent, os
def note_process():
    while True:
        print("greenlet in", os.getpid(), flush=True)
        gevent.sleep(0.05)
if "GREENLET_STARTED" not in os.environ:  # A spawned process reads the settings anew.
    os.environ["GREENLET_STARTED"] = "1"
    gevent.spawn(note_process)
"""


@pytest.mark.postgres
@pytest.mark.needs("psycopg")
def test_under_gevent_no_greenlet_lives_on_in_upkeep(cluster):
    """Those of the pool would read the worker's sockets, which hangs a task only now and then."""
    (cluster.folder / "pooled.py").write_text(SETTINGS + GREENLET)
    env = {"DJANGO_SETTINGS_MODULE": "pooled", "PYTHONPATH": f"{ROOT}:{cluster.folder}"}
    worker = cluster.start("worker", [*CELERY, "worker", "--pool=gevent", "--concurrency=5"], env)
    moved_by_upkeep = echo.using(run_after=timedelta(seconds=1)).enqueue("later")
    assert moved_by_upkeep.wait(60) == "later"
    assert set(re.findall(r"greenlet in (\d+)", worker.log)) == {str(worker.pid)}
