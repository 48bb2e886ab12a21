"""A worker in a project that has turned on Django's own pool of connections."""

from datetime import timedelta

import pytest

from tests.sample.basics import echo
from tests.support.cluster import ROOT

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
