"""Belfry in a project that lacks Django's admin, auth and contenttypes, and django-celery-beat."""

import json
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.cluster import ROOT
from tests.support.waiting import wait_until

AUTH = "django.contrib.auth django.contrib.contenttypes"
LOAD_COMMANDS = """
import tasks_app.http.urls
from django.core.management import get_commands, load_command_class
for name, app in get_commands().items():
    load_command_class(app, name)
"""
USE_ACCOUNTS = """
from django.contrib.auth import get_user_model
from tasks_app.models import ApiToken, Tenant
users = get_user_model()
user = users.objects.create(**{users.USERNAME_FIELD: "ada@example.com"})
Tenant.objects.get_or_create(name="north")[0].members.add(user)
assert ApiToken.objects.owner_of(ApiToken(user=user, name="token").issue()) == user
user.delete()
assert not ApiToken.objects.exists()
"""


@pytest.fixture
def environment(cluster, backend, tmp_path):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(tmp_path / "bare.sqlite3")}
    if is_postgres := backend.name == "postgres":
        cluster.postgres.execute("CREATE DATABASE bare")
        address = {"HOST": "127.0.0.1", "PORT": cluster.postgres.port, "USER": "postgres"}
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "bare", **address}
    yield {
        "DJANGO_SETTINGS_MODULE": "bare.settings",
        "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parent, ROOT])),
        "BARE_DATABASE": json.dumps(database),
        "CELERY_BROKER_URL": None,
    }
    if is_postgres:
        cluster.close()
        cluster.postgres.execute("DROP DATABASE bare WITH (FORCE)")


@pytest.fixture
def manage(cluster, environment):
    def manage(*words, apps="", status=0):
        done = cluster.run([sys.executable, "-m", "django", *words], env={**environment, "BARE_APPS": apps})
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr

    return manage


def test_accounts_can_be_added_later(manage):
    assert manage("migrate") == ""
    manage("makemigrations", "--check")
    manage("shell", "--command", "from tasks_app.models import Tenant; Tenant.objects.create(name='north')")
    assert "This project has no accounts" in manage("apitoken", "list", status=1)

    manage("migrate", "auth", apps=AUTH)
    manage("migrate", apps=AUTH)

    manage("shell", "--command", USE_ACCOUNTS, apps=AUTH)
    manage("migrate", "--check", apps=AUTH)
    manage("makemigrations", "--check", apps=AUTH)


def test_tasks_can_be_seen_and_steered_and_belfry_removed(manage):
    manage("migrate")
    manage("shell", "--command", "from tasks_app import Task; Task.named('bare.tasks.add').enqueue(1, 2)")

    for words in ["list"], ["show", "1"], ["cancel", "1"], ["retry", "1"]:
        manage("tasks", *words)
    assert "no broker can take them" in manage("scheduler", "uninstall", "--yes", status=1)
    manage("scheduler", "uninstall", "--yes", "--force")

    tables = "connection.introspection.table_names()"
    manage(
        "shell", "--command", f"from django.db import connection; assert {tables} == ['django_migrations']"
    )


def test_a_user_model_needs_no_auth_app(manage):
    assert manage("migrate", apps="bare.people") == ""
    manage("makemigrations", "--check", apps="bare.people")
    manage("shell", "--command", USE_ACCOUNTS, apps="bare.people")

    manage("migrate", apps=f"bare.people {AUTH} django_celery_beat")
    manage("migrate", "tasks_app", "zero", apps="bare.people")


@pytest.mark.once
def test_the_commands_work_and_say_that_a_job_waits_for_our_beat(manage):
    manage("migrate")
    manage("shell", "--command", LOAD_COMMANDS)
    assert "Groups need 'django.contrib.auth'" in manage("scheduler", "groups", status=1)

    assert "your own fires no job" in manage(
        "schedule_task", "--shell", "true", "--every", "1h", "--name", "job"
    )
    assert "belfry.W001" in manage("migrate")
    manage("scheduler", "tick")
    manage("scheduler", "uninstall", "--yes", "--force")


def test_a_call_a_chord_and_a_schedule_run(cluster, environment, manage):
    manage("migrate")
    up = cluster.start("up", [sys.executable, "-m", "django", "up", "--concurrency=1"], environment)

    manage("shell", "--command", "import bare.day")

    assert "Traceback" not in up.log


@pytest.mark.once
def test_the_calls_of_celery_s_own_beat_are_stored(cluster, environment, manage, tmp_path):
    manage("migrate")
    beat = [sys.executable, "-m", "celery", "-A", "bare", "beat", f"--schedule={tmp_path / 'schedule'}"]
    cluster.start("beat", beat, environment)

    with closing(sqlite3.connect(tmp_path / "bare.sqlite3")) as database:
        stored = wait_until(lambda: database.execute("SELECT type FROM tasks_app_workertask").fetchall())
        assert stored[0] == ("bare.tasks.add",)
        assert not database.execute("SELECT * FROM tasks_app_recurrenttask").fetchall()
