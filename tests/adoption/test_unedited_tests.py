"""A project's own tests pass with Belfry as they do without it."""

import os
import re
import sys
from pathlib import Path

import pytest
from celery import Celery

from tasks_app.celery import durability
from tests.support.cluster import ROOT

PROJECT = Path(__file__).parent / "unedited"
BELFRY = "tasks_app"
PYTEST = ["pytest", "-q", "-c", os.devnull, "--noconftest", "-p", "no:cacheprovider", "store/suite.py"]
DJANGO = ["django", "test", "--noinput", "store.suite"]


@pytest.mark.postgres
@pytest.mark.parametrize(
    ("runner", "new_apps", "durable", "summary"),
    [
        pytest.param(PYTEST, "", None, r"^19 passed", id="without Belfry"),
        pytest.param(PYTEST, BELFRY, None, r"^19 passed", id="pytest"),
        pytest.param(
            DJANGO, BELFRY, "store.*", r"^Ran 18 tests.*\s+OK$", id="Django's runner, with patterns"
        ),
    ],
)
def test_they_pass(cluster, runner, new_apps, durable, summary):
    env = {
        "DJANGO_SETTINGS_MODULE": "store.settings",
        "PYTHONPATH": os.pathsep.join(map(str, [PROJECT, ROOT])),
        "STORE_NEW_APPS": new_apps,
        "STORE_DURABLE": durable,
        "STORE_DATABASE_PORT": cluster.postgres.port,
        "STORE_BROKER_URL": cluster.redis.url,
    }

    ran = cluster.run([sys.executable, "-m", *runner], env=env, cwd=PROJECT, fresh=True)

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert re.search(summary, ran.stdout + ran.stderr, re.MULTILINE)


@pytest.mark.parametrize(("broker", "joins"), [("belfry://", True), ("pyamqp://", False)])
def test_a_test_s_worker_runs_stored_tasks_if_there_is_no_other_broker(monkeypatch, broker, joins):
    monkeypatch.setattr(durability, "is_asked_by_test", False)
    monkeypatch.setenv("CELERY_BROKER_URL", broker)

    assert durability.is_off_for_tests(Celery(set_as_current=False, fixups=[])) is not joins
