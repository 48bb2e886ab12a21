"""Belfry in a project with its own Celery app, user model, admin site and time zone, behind PgBouncer."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.cluster import ROOT
from tests.support.programs import require
from tests.support.servers import PgBouncer

DJANGO = [sys.executable, "-m", "django"]
CELERY = [sys.executable, "-m", "celery", "-A", "host"]


def host_environment(database_port, broker_url):
    return {
        "DJANGO_SETTINGS_MODULE": "host.settings",
        "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parent, ROOT])),
        "DATABASE_URL": None,
        "CELERY_BROKER_URL": None,
        "HOST_DATABASE_PORT": database_port,
        "HOST_BROKER_URL": broker_url,
    }


@pytest.fixture
def host(cluster):
    require(PgBouncer.program)
    cluster.postgres.execute("CREATE DATABASE host")
    with PgBouncer(cluster.postgres) as bouncer:
        yield host_environment(bouncer.port, cluster.redis.url)
        cluster.close()
    cluster.postgres.execute("DROP DATABASE host WITH (FORCE)")


@pytest.mark.postgres
def test_two_apps_a_scheduler_and_a_migration_are_all_it_takes(cluster, host):
    migrated = cluster.run([*DJANGO, "migrate"], env=host)
    assert (migrated.returncode, migrated.stderr) == (0, "")
    worker = [*CELERY, "worker", "--concurrency=1", "--queues=shop,billing", "--without-mingle"]
    services = [cluster.start("worker", worker, host), cluster.start("beat", [*CELERY, "beat"], host)]

    day = cluster.run([*DJANGO, "shell", "--verbosity=0", "--command", "import host.day"], env=host)

    assert day.returncode == 0, day.stderr
    seen = json.loads(day.stdout)
    assert seen["orders"] == [500, "billed 5"]
    assert seen["bills"] == [["billing", {"amount": 5}]]
    assert seen["in the result backend"]
    assert seen["rows"] == ["celery.backend_cleanup", "hourly", "pulse"]
    assert (seen["zone"], seen["author"]) == ("Asia/Kolkata", "boss@example.com")
    assert seen["pages"]["taskrun"]
    assert all(seen["pages"].values()), day.stderr
    assert seen["unsuccessful"] == []
    assert not [service.log for service in services if "Traceback" in service.log]
