"""`scheduler uninstall`: what it refuses, and that a project goes on as if it had never had Belfry."""

import json
import os
import sys
from pathlib import Path

import pytest
from celery import chord
from django.contrib.auth.models import Group, Permission
from django.core.management import CommandError, call_command
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import Batch, jobs
from tasks_app.broker import store
from tasks_app.celery.running import forwarding
from tasks_app.models import Worker, WorkerTask
from tasks_app.operations.accounts import roles
from tasks_app.operations.maintenance import uninstalling
from tasks_app.retention import daily
from tasks_app.schedules import Every
from tests.sample.adopted import plus, total
from tests.sample.basics import add
from tests.sample.functions import review
from tests.support.cluster import ROOT

PROJECT = Path(__file__).parents[1] / "adoption" / "unedited"
DJANGO = [sys.executable, "-m", "django"]


def define_a_job():
    return jobs.define("nightly", schedule=Every(3600), steps=[jobs.Call(add, a=1)])


def run_an_inactive_job():
    jobs.run(job := define_a_job())
    jobs.deactivate(job)


def start_a_call():
    plus.delay(1, 2)
    WorkerTask.objects.update(lock_token=1)


def add_a_periodic_row():
    every = IntervalSchedule.objects.create(every=1, period="days")
    PeriodicTask.objects.create(name="daily sum", task=add.type, interval=every)


def open_a_batch():
    with Batch("sums") as batch:
        plus.apply_async((1, 2), batch=batch)


@pytest.mark.parametrize(
    ("leave_work", "reason"),
    [
        (lambda: add.enqueue(1), f"not Celery's are not over: {add.type}"),
        (lambda: add.using(run_after=60).enqueue(1), f"not Celery's are not over: {add.type}"),
        (lambda: chord([plus.s(1, 2), plus.s(3, 4)])(total.s()), "Chords count their members"),
        (define_a_job, "Jobs are active: nightly"),
        (run_an_inactive_job, "Runs of jobs are not over"),
        (start_a_call, "have started and not ended"),
        (add_a_periodic_row, "name a @task: daily sum"),
        (open_a_batch, "Batches are not over"),
        (lambda: review.start({"text": "A draft"}), "Runs of workflows are not over"),
    ],
)
def test_it_refuses_to_lose_work(transactional_db, leave_work, reason):
    plus.delay(5, 6)
    leave_work()
    before = WorkerTask.objects.count()

    with pytest.raises(CommandError, match=reason):
        call_command("scheduler", "uninstall", "--yes")

    assert WorkerTask.objects.count() == before
    uninstalling.check(force=True)


def test_it_refuses_to_lose_a_message_of_belfry_s_own_broker(transactional_db):
    store.put({"mail": None, "replies": 60}, "{}", 0)

    with pytest.raises(CommandError, match=r"queues of belfry://: mail\. "):
        call_command("scheduler", "uninstall", "--yes")


def test_not_even_force_takes_the_tables_from_a_live_worker(db):
    Worker.objects.create(id="busy@elsewhere", host="elsewhere", pid=1)

    with pytest.raises(CommandError, match="running: busy@elsewhere"):
        call_command("scheduler", "uninstall", "--yes", "--force")


def test_it_asks_first_and_the_purges_are_no_reason_to_refuse(db, settings, monkeypatch):
    settings.SCHEDULER_PURGE_JOBS = True
    daily.declare_purges()
    jobs.run("purgelogs")
    monkeypatch.setattr("builtins.input", lambda question: "no")

    with pytest.raises(CommandError, match="give --yes"):
        call_command("scheduler", "uninstall")


@pytest.mark.postgres
def test_a_call_that_the_broker_does_not_take_stays_stored(transactional_db, monkeypatch):
    def refuse(message, producer):
        raise producer.connection.connection_errors[0]("full")

    plus.delay(1, 2)
    monkeypatch.setattr(forwarding, "publish", refuse)

    with pytest.raises(CommandError, match="The broker is not available"):
        call_command("scheduler", "uninstall", "--yes")

    assert WorkerTask.objects.count() == 1


def test_a_group_with_permissions_of_the_project_stays(db):
    roles.create_groups()
    Group.objects.get(name="Belfry Author").permissions.add(Permission.objects.get(codename="add_user"))

    roles.delete_groups()

    assert [group.name for group in Group.objects.all()] == ["Belfry Author"]


INVENTORY = """
import json
from django.db import connections

found = []
for connection in connections.all():
    catalogues = {
        "sqlite": ["name FROM sqlite_master", "name FROM sqlite_sequence WHERE name LIKE 'tasks_app%'"],
        "postgresql": ["relname FROM pg_class", "proname FROM pg_proc", "typname FROM pg_type"],
    }
    for rows in [
        *catalogues[connection.vendor],
        "app || name FROM django_migrations",
        "app_label || model FROM django_content_type",
        "codename FROM auth_permission",
        "name FROM auth_group",
        "name FROM django_celery_beat_periodictask",
    ]:
        cursor = connection.cursor()
        cursor.execute(f"SELECT {rows}")
        found += [f"{connection.alias}: {name}" for (name,) in cursor.fetchall()]
print(json.dumps(sorted(found)))
"""
USE_BELFRY = """
import json
from celery import chord
from django.contrib.auth.models import Group, User
from django_celery_beat.models import IntervalSchedule, PeriodicTask
from store.celery import add
from tasks_app import Task, jobs
from tasks_app.models import FutureTask, WorkerTask
from tasks_app.operations.accounts import roles
from tasks_app.schedules import Every

roles.create_groups()
ann = User.objects.create(username="ann")
ann.groups.add(Group.objects.first())
jobs.deactivate(jobs.define("old", schedule=Every(60), steps=[jobs.Call(add, first=1, second=2)], by=ann))
every = IntervalSchedule.objects.create(every=1, period="days")
PeriodicTask.objects.create(name="greeting", task="tasks_app.hello", interval=every, enabled=False)
results = [
    add.delay(1, 2),
    (add.s(1, 2) | add.s(3) | add.s(4)).delay(),
    chord([add.s([1], [2]), add.s([3], [4])])(add.s([5])),
    add.apply_async((5, 6), countdown=1),
]
Task.of(add).using(run_after="1h").enqueue(7, 8)
assert (WorkerTask.objects.count(), FutureTask.objects.count()) == (4, 2)
print(json.dumps([each.id for each in results]))
"""
GO_ON_WITHOUT = """
import json, sys
from django.contrib.auth.models import User
from django.core.management import call_command
from store.celery import app

results = [app.AsyncResult(each).get(timeout=60) for each in json.load(sys.stdin)]
[scheduled] = app.control.inspect(timeout=60, limit=1).scheduled().values()
User.objects.get().delete()
call_command("flush", interactive=False)
print(json.dumps([results, [each["request"]["kwargs"] for each in scheduled]]))
"""


@pytest.mark.postgres
@pytest.mark.parametrize("on_sqlite", [False, True])
def test_the_project_goes_on_without_belfry(cluster, tmp_path, request, on_sqlite):
    cluster.postgres.execute("CREATE DATABASE store")
    request.addfinalizer(lambda: cluster.postgres.execute("DROP DATABASE store WITH (FORCE)"))
    without = {
        "DJANGO_SETTINGS_MODULE": "store.settings",
        "PYTHONPATH": os.pathsep.join(map(str, [PROJECT, ROOT])),
        "STORE_NEW_APPS": "django_celery_beat",
        "STORE_DATABASE_PORT": cluster.postgres.port,
        "STORE_SQLITE_FILE": tmp_path / "store.sqlite3",
        "STORE_DEFAULT_IS_SQLITE": "1" if on_sqlite else None,
        "STORE_BROKER_URL": cluster.redis.url,
    }
    with_belfry = without | {"STORE_NEW_APPS": "django_celery_beat tasks_app"}

    def manage(env, *arguments, input=None):
        done = cluster.run([*DJANGO, *arguments], env=env, input=input, fresh=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def run(env, program, input=None):
        return manage(env, "shell", "--verbosity=0", "--command", program, input=input)

    migrate = "from django.core.management import call_command as call\n"
    migrate += "for alias in 'default', 'archive': call('migrate', database=alias, verbosity=0)\n"
    before = run(without, migrate + INVENTORY)
    ids = run(with_belfry, migrate + USE_BELFRY)

    said = manage(with_belfry, "scheduler", "uninstall", input="yes\n")
    manage(with_belfry, "scheduler", "uninstall", "--yes", "--database=archive")

    assert "Calls handed to the broker: 6." in said
    assert [path.name for path in tmp_path.iterdir()] == ["store.sqlite3"]
    assert json.loads(run(without, INVENTORY)) == json.loads(before)
    worker = [sys.executable, "-m", "celery", "-A", "store", "worker", "--concurrency=1", "--without-mingle"]
    cluster.start("worker", worker, without)
    results, scheduled = json.loads(run(without, GO_ON_WITHOUT, input=ids))
    assert results == [3, 10, [[1, 2], [3, 4], 5], 11]
    assert scheduled == [{"first": 7, "second": 8}]
