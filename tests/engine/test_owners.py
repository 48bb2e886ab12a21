"""Whatever an owner or an observer does, a task is on record as it ended, and its ending is not lost."""

from datetime import UTC, datetime
from importlib import import_module
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.contrib.auth.models import Group
from django.db import connection
from django.db.migrations.loader import MigrationLoader
from django.db.models.functions import Now

from tasks_app import jobs
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import db
from tasks_app.engine.enqueueing.enqueue import enqueue
from tasks_app.engine.settling import owners, pending_endings
from tasks_app.engine.tasks.new_tasks import NewTask, Owner
from tasks_app.models import Notification, PendingEnding, TaskRun, WorkerTask
from tests.sample.basics import add
from tests.support.jobs import STEPS, work


@pytest.fixture(params=["db", "transactional_db"], ids=["in a transaction", "alone"])
def database(request):
    request.getfixturevalue(request.param)


class Follower:
    """Writes down each result that it takes. It raises on the `bad` ones, and leaves the `held` owners."""

    def __init__(self):
        self.bad, self.held = set(), set()

    def __call__(self, endings):
        for ending in endings:
            if ending.task.owner_id not in self.held:
                Group.objects.create(name=ending.result)
            if ending.result in self.bad:
                db.query(
                    "SELECT nothing FROM nowhere" if connection.vendor != "sqlite" else "SELECT %(x)s", x=self
                )
        return [ending for ending in endings if ending.task.owner_id in self.held]


@pytest.fixture
def follower(monkeypatch):
    monkeypatch.setitem(owners.handlers, "follower", follower := Follower())
    return follower


def owned(number, owner_id, kind="follower", **options):
    data = f'{{"a": {number}}}'
    return enqueue(NewTask(add.task_type.name, data, TaskOptions(**options), owner=Owner(kind, owner_id)))


def taken():
    return [int(name) for name in Group.objects.order_by("id").values_list("name", flat=True)]


def try_again(times=1):
    for _ in range(times):
        PendingEnding.objects.update(retry_at=Now())
        pending_endings.redeliver()


def statuses():
    return set(TaskRun.objects.values_list("status", flat=True))


@pytest.mark.parametrize("atomic", [False, True])
def test_a_fault_holds_back_only_that_owner_whose_endings_stay_in_order(database, follower, atomic):
    follower.bad = {"3"}
    for number in range(1, 9):
        owned(number, owner_id=1 + number % 2, atomic=atomic)

    work()
    assert (taken(), statuses(), TaskRun.objects.count()) == ([1, 2, 4, 6, 8], {"succeeded"}, 8)

    follower.bad = set()
    try_again()
    assert (taken()[5:], PendingEnding.objects.count(), Notification.objects.count()) == ([3, 5, 7], 0, 0)


def test_an_ending_does_not_overtake_one_that_was_stored(db, follower):
    follower.held = {1}
    owned(1, owner_id=1)
    work()
    assert taken() == []

    follower.held = set()
    owned(2, owner_id=1)
    work()
    assert taken() == [1, 2]


def test_an_ending_that_cannot_be_read_is_kept_and_holds_back_only_its_owner(db, follower):
    follower.held = {1, 2}
    unreadable, *_ = [owned(number, owner_id) for number, owner_id in enumerate([1, 1, 2])]
    work()
    PendingEnding.objects.filter(task_id=unreadable).update(outcome="{}")

    follower.held = set()
    try_again()

    assert (taken(), PendingEnding.objects.count()) == ([2], 2)


def test_an_unknown_kind_is_kept_and_reported_once_until_a_worker_knows_it(db, monkeypatch):
    owned(1, owner_id=1, kind="newer")
    work()
    assert (statuses(), Notification.objects.count()) == ({"succeeded"}, 0)

    try_again(pending_endings.FAULTS_BEFORE_REPORT + 2)
    assert "No worker knows a 'newer'" in Notification.objects.get().body

    TaskRun.objects.all().delete()
    monkeypatch.setitem(owners.handlers, "newer", Follower())
    try_again()
    assert (taken(), PendingEnding.objects.count()) == ([1], 0)


def test_an_observer_that_raises_misses_nothing_and_repeats_nothing(db, follower, monkeypatch):
    monkeypatch.setattr(owners, "observers", ["follower", *owners.observers])
    follower.bad = {"2"}
    run = jobs.run(jobs.define("job", steps=[jobs.Call(add, a=2)]))
    add.enqueue(3)

    work()
    assert (taken(), statuses(), jobs.get_run(run).status) == ([3], {"succeeded"}, "succeeded")

    follower.bad = set()
    try_again()
    assert (taken(), jobs.get("job").run_count) == ([3, 2], 1)


def test_an_ending_that_the_first_release_stored_is_taken_up(transactional_db):
    run = jobs.run(jobs.define("job", steps=STEPS))
    WorkerTask.objects.all().delete()
    loader, started = MigrationLoader(connection), datetime(2027, 1, 1, tzinfo=UTC)
    old = loader.project_state(("tasks_app", "0002_postgresql")).apps.get_model("tasks_app", "StepEnding")
    migration = import_module("tasks_app.migrations.0004_jobs")
    with connection.schema_editor() as editor:
        if connection.vendor == "postgresql":
            editor.execute("DROP VIEW tasks_app_stepending")
        editor.create_model(old)
        old.objects.create(
            run_id=run.pk, status="failed", started_at=started, duration=2, exit_code=3, error="No."
        )
        both = SimpleNamespace(get_model=lambda *name: old if "StepEnding" in name else apps.get_model(*name))
        migration.carry_over_endings(both, editor)
        editor.delete_model(old)
        if connection.vendor == "postgresql":
            editor.execute(migration.REFUSING_VIEW)

    pending_endings.redeliver()

    run = jobs.get_run(run)
    assert (run.status, run.started_at, run.duration, run.exit_code, run.error) == (
        "failed",
        started,
        2,
        3,
        "No.",
    )
