"""A web process loads what a caller needs, and the rest of Belfry once it does more than call."""

import json
import os
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from django.db import connection

from tasks_app import Batch
from tasks_app.models import PendingEnding, TaskBatch, WorkerTask
from tests.sample.basics import add as adding
from tests.support.cluster import ROOT

pytestmark = pytest.mark.postgres

PROJECT = Path(__file__).parent / "unedited"
START = """
import json, sys
from django.core.wsgi import get_wsgi_application
from store.celery import add

get_wsgi_application()
"""
NOT_FOR_CALLERS = (
    *("admin.base", "checks", "http", "jobs", "management", "notifications", "retention", "scheduler_db"),
    *(
        "schedules",
        "worker",
        "workflows",
        "celery.periodic",
        "engine.claiming.claim",
        "operations.accounts.access",
    ),
)
LIBRARIES = ("celery.beat", "celery.apps.worker", "cronsim", "rich", "smtplib", "urllib.request")


@pytest.fixture
def web(cluster):
    """Run a program in a new process of a project, and return the JSON that it prints."""
    env = {
        "DJANGO_SETTINGS_MODULE": "store.settings",
        "PYTHONPATH": os.pathsep.join(map(str, [PROJECT, ROOT])),
        "STORE_DATABASE_PORT": cluster.postgres.port,
        "STORE_DATABASE_NAME": connection.settings_dict["NAME"],
        "STORE_BROKER_URL": cluster.redis.url,
    }

    def run(program, apps=""):
        command = [sys.executable, "-c", START + dedent(program)]
        ran = cluster.run(command, env=env | {"STORE_NEW_APPS": f"tasks_app {apps}"}, fresh=True)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout)

    return run


@pytest.mark.parametrize("apps", ["", "django.contrib.admin", "django.contrib.admin django_celery_beat"])
def test_a_caller_loads_no_more_than_it_needs(web, apps):
    program = """
        from django.template import engines
        from django.urls import get_resolver
        from tasks_app import backlog
        from tasks_app.tasks import hello

        get_resolver().reverse_dict
        engines["django"].from_string("A page of the project's own.").render()
        add.delay(1, 2).state, hello.enqueue("Ada").status
        assert backlog() == 2
        print(json.dumps([*sys.modules]))
    """
    loaded = web(program, apps)

    unwanted = {*LIBRARIES, *(f"tasks_app.{name}" for name in NOT_FOR_CALLERS)}
    if "jwt" in loaded:  # redis-py 5 imports it for its own use.
        unwanted.remove("urllib.request")
    assert unwanted.intersection(loaded) == set()


def test_what_is_loaded_late_misses_no_signal_and_shows_no_secret(web):
    late = web("""
        from celery import signals as celerys
        from django.core import signals as cores
        from django.db.models import signals as models
        from tasks_app import conf
        from tasks_app.core import features

        def heard_and_hidden():
            signals = [each for module in (celerys, cores, models) for each in vars(module).values()]
            receivers = [entry[1] for each in signals for entry in getattr(each, "receivers", None) or ()]
            functions = [each() if type(each).__module__ == "weakref" else each for each in receivers]
            names = {f"{each.__module__}.{each.__name__}" for each in functions if hasattr(each, "__name__")}
            secrets = {name for name, setting in conf.declared.items() if setting.is_secret}
            return {name for name in names if name.startswith("tasks_app")} | secrets

        at_start = heard_and_hidden()
        features.load()
        print(json.dumps(sorted(name.rpartition(".")[0] or name for name in heard_and_hidden() - at_start)))
    """)

    assert late == [
        "tasks_app.batches.members",  # Only Belfry's purges delete a batch.
        "tasks_app.celery.running.unknown",  # Only a worker sends that signal.
        "tasks_app.operations.clock",  # It forgets only what it has been asked.
    ]


def test_a_caller_that_ends_a_task_tells_its_owner(web):
    with Batch("one") as batch:
        member = adding.using(batch=batch).enqueue(1)

    web(f"from tasks_app.engine import control; print(control.cancel([{member.id}]))")

    assert not PendingEnding.objects.exists()
    assert TaskBatch.objects.get().finished_at


def test_a_caller_s_member_counts_in_its_batch(web):
    with Batch("two") as batch:
        adding.using(batch=batch).enqueue(1)

    web(f"from tasks_app.tasks import hello; print(hello.using(batch={batch.id}).enqueue().id)")

    assert batch.counts.members == 2


def test_a_caller_s_retry_returns_to_its_batch(web):
    with Batch("one") as batch:
        member = adding.using(batch=batch).enqueue(1)
    member.cancel()

    web(f"from tasks_app import TaskHandle; print(TaskHandle({member.id}).retry().id)")

    assert WorkerTask.objects.get().owner_id == batch.id


def test_a_caller_finds_belfry_s_own_task_types(web):
    assert (
        web("from tasks_app import Task; print(json.dumps(Task.named('belfry.shell').type))")
        == "belfry.shell"
    )
