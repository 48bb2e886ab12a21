"""Entries of CELERY_BEAT_SCHEDULE that no row holds, and their way to rows and back."""

import os
from datetime import timedelta
from decimal import Decimal

import pytest
from celery import beat, current_app, schedules, signals
from celery.beat import BeatLazyFunc
from celery.schedules import crontab
from django.utils import timezone
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app import jobs
from tasks_app.beat import JobScheduler
from tasks_app.celery.periodic import bookmarks, declared, entries, rows
from tasks_app.celery.running import forwarding
from tasks_app.engine import recurrence
from tasks_app.engine.database import db
from tasks_app.models import Beat, Notification, TaskRun, WorkerTask
from tasks_app.operations.monitoring import diagnosis, health
from tasks_app.schedules import Cron
from tasks_app.worker import inline
from tests.sample import adopted
from tests.sample.basics import add
from tests.support.cluster import ROOT
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("transactional_db")

MINUTE, HOUR = timedelta(minutes=1), timedelta(hours=1)
TWO_BEATS = """
from datetime import UTC, datetime
from celery.schedules import BaseSchedule
from tests.settings import *

class Always(BaseSchedule):
    def is_due(self, last_run_at):
        return True, 0.5

INSTALLED_APPS.remove("django_celery_beat")
call = {"task": "tests.sample.adopted.describe_request"}
CELERY_BEAT_SCHEDULE = {
    "plain": {**call, "schedule": 0.5},
    "asked": {**call, "schedule": Always()},
    "overdue": {**call, "schedule": 3600, "last_run_at": datetime(2020, 1, 1, tzinfo=UTC)},
}
"""


class WhileDirty(schedules.BaseSchedule):
    """It is due whenever it is asked, so only its answer of when to ask again spaces its runs."""

    is_dirty, seconds = True, 60

    def __init__(self):
        super().__init__()
        self.asked = []

    def is_due(self, last_run_at):
        self.asked.append(last_run_at)
        return self.is_dirty, self.seconds


@pytest.fixture
def start(monkeypatch):
    """Do what a beat does as it starts with these entries."""

    def start(*, has_rows=False, **given):
        schedule = {name: {"task": adopted.describe_request.name, **entry} for name, entry in given.items()}
        monkeypatch.setattr(rows, "are_installed", lambda: has_rows)
        monkeypatch.setitem(current_app.conf.changes, "CELERY_BEAT_SCHEDULE", schedule)
        declared.store_beat_schedule()

    return start


def fired(after=timedelta(0)):
    """Fire as a beat would some time from now, and return the names of the new tasks."""
    entries.review()
    if rows.are_installed():
        bookmarks.review_all()
    names, now = [], db.now() + after
    while moves := recurrence.fire_due(now=now):
        names += [task.name for move in moves for task in move.tasks]
    return sorted(names)


def test_each_slot_fires_once_and_a_restart_moves_none(start):
    given = {"hourly": {"schedule": HOUR}, "daily": {"schedule": crontab("0", "3")}}
    start(**given)
    assert fired() == []
    assert fired(49 * HOUR) == ["daily", "hourly"]

    start(**given)
    assert fired(49 * HOUR) == []
    assert "hourly" in fired(50 * HOUR)
    assert not PeriodicTask.objects.exists()


@pytest.mark.once
def test_a_slot_is_the_call_that_celery_s_own_beat_makes(start):
    entry = {
        "schedule": 3600,
        "args": ("a", BeatLazyFunc(int, "7")),
        "kwargs": {"price": Decimal("1.50")},
        "options": {"queue": "reports", "headers": {"tenant": "x"}, "expires": 90000, "time_limit": 7},
    }
    start(ours={**entry, "last_run_at": timezone.now() - 2 * HOUR})
    assert fired() == ["ours"]
    celerys = beat.Scheduler(current_app, lazy=True)
    celerys.apply_async(celerys.Entry("its", adopted.describe_request.name, app=current_app, **entry))
    inline.run_due()

    ours, its = (
        (
            run.queue,
            run.options["timeout"],
            run.result["headers"]["tenant"],
            *map(run.result.get, ("args", "kwargs")),
        )
        for run in TaskRun.objects.order_by("task_id")
    )
    assert ours == its
    assert rows.celery_queues() == {"reports"}


@pytest.mark.once
def test_a_changed_schedule_counts_from_the_last_run_and_a_removed_one_stops(start):
    start(changed={"schedule": 10 * HOUR}, removed={"schedule": HOUR})
    assert fired() == []

    start(changed={"schedule": HOUR})

    assert fired(2 * HOUR) == ["changed"]
    assert entries.bookmarks().count() == 1


@pytest.mark.once
def test_an_older_beat_leaves_a_new_entry_to_the_beat_that_knows_it(start, monkeypatch):
    start(new={"schedule": HOUR})
    with monkeypatch.context() as older:
        older.setitem(current_app.conf.changes, "CELERY_BEAT_SCHEDULE", {})
        assert fired(2 * HOUR) == []

    assert fired(2 * HOUR) == ["new"]


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("had_rows", [False, True])
def test_django_celery_beat_comes_or_goes_and_the_next_slot_stays(start, had_rows, has_run):
    start(has_rows=had_rows, hourly={"schedule": HOUR})
    last = 5 * HOUR if has_run else timedelta(0)
    assert fired(last) == ["hourly"] * has_run

    for has_rows in not had_rows, had_rows:
        start(has_rows=has_rows, hourly={"schedule": HOUR})
        assert fired(last + 59 * MINUTE) == []
        last += 61 * MINUTE
        assert fired(last) == ["hourly"]


@pytest.mark.parametrize("had_rows", [False, True])
def test_a_beat_from_before_that_change_doubles_no_slot(start, monkeypatch, had_rows):
    start(has_rows=had_rows, hourly={"schedule": HOUR})
    start(has_rows=not had_rows, hourly={"schedule": HOUR})

    names = []
    for has_rows in had_rows, not had_rows, had_rows:
        monkeypatch.setattr(rows, "are_installed", lambda has_rows=has_rows: has_rows)
        names += fired(2 * HOUR)
    assert names == ["hourly"]


@pytest.mark.once
def test_rows_follow_what_was_declared_while_they_were_out_of_reach(start, caplog):
    hourly = {"schedule": HOUR}
    start(has_rows=True, gone=hourly, back=hourly)
    start(has_rows=True, gone=hourly)
    PeriodicTask.objects.create(name="by hand", task=add.type, interval=IntervalSchedule.objects.get())
    fired()

    start(back=hourly)
    assert "by hand" in caplog.text
    assert fired(2 * HOUR) == ["back"]

    start(has_rows=True, back=hourly)
    assert fired(4 * HOUR) == ["back", "by hand"]


@pytest.mark.parametrize("has_rows", [False, True])
def test_a_class_with_its_own_is_due_is_asked_once_for_all_beats(start, has_rows):
    start(has_rows=has_rows, index={"schedule": WhileDirty()})
    assert fired() == ["index"]

    start(has_rows=has_rows, index={"schedule": (other := WhileDirty())})
    assert (fired(MINUTE / 2), other.asked) == ([], [])
    other.is_dirty = False
    assert fired(2 * MINUTE) == []
    other.is_dirty = True
    assert fired(4 * MINUTE) == ["index"]
    assert other.asked[0] == other.asked[1]


def test_the_row_of_such_an_entry_stays_enabled_and_current_and_can_pause_it(start):
    last_run = timezone.now() - 5 * HOUR
    PeriodicTask.objects.create(
        name="index",
        task=adopted.describe_request.name,
        interval=IntervalSchedule.objects.create(every=1, period="seconds"),
        last_run_at=last_run,
    )
    start(has_rows=True, index={"schedule": (schedule := WhileDirty())})

    assert fired() == ["index"]
    assert schedule.asked == [last_run]
    row = PeriodicTask.objects.get()
    assert (row.enabled, row.total_run_count, row.last_run_at > last_run) == (True, 1, True)

    PeriodicTask.objects.update(enabled=False)
    assert fired(2 * MINUTE) == []


@pytest.mark.once
def test_a_schedule_with_its_own_clock_is_asked(start):
    soon = timezone.now() + 2 * HOUR
    start(ahead={"schedule": schedules.schedule(HOUR, nowfun=lambda: soon)})

    assert fired() == ["ahead"]


def test_a_broken_entry_is_on_record_and_stops_no_other(start):
    class Asks(WhileDirty):
        def is_due(self, last_run_at):
            db.query("SELECT nonsense")

    start(asks={"schedule": Asks()}, never={"schedule": "never"}, sound={"schedule": WhileDirty()})
    assert fired() == ["asks", "never", "sound"]
    assert fired() == []
    inline.run_due()

    errors = dict(TaskRun.objects.values_list("name", "error"))
    assert ("nonsense" in errors["asks"], "is no schedule" in errors["never"]) == (True, True)
    assert not errors["sound"]
    assert Notification.objects.filter(title__contains="asks").exists()


@pytest.mark.once
def test_a_suspension_skips_slots(start):
    start(hourly={"schedule": HOUR}, index={"schedule": WhileDirty()})
    recurrence.suspend()

    assert fired(2 * HOUR) == []


@pytest.mark.once
def test_the_admin_lists_entries(start, admin_client):
    start(hourly={"schedule": 3600})
    fired()

    assert "every 3600 seconds" in admin_client.get("/admin/tasks_app/recurrenttask/").text
    assert "hourly" in admin_client.get("/admin/tasks_app/").text


@pytest.mark.once
@pytest.mark.parametrize("has_rows", [False, True])
def test_going_back_to_another_beat_raises_no_alarm(start, monkeypatch, has_rows):
    start(has_rows=has_rows, hourly={"schedule": HOUR})
    fired()
    later = db.now() + 9 * HOUR
    assert [*health.overdue_schedules(later)]

    monkeypatch.setitem(current_app.conf.changes, "CELERY_BEAT_SCHEDULER", "their:Scheduler")
    monkeypatch.setattr(forwarding, "_repeat", lambda *_: None)  # Its thread would outlast this test.
    signals.beat_init.send(beat.Service(current_app, scheduler_cls="celery.beat:Scheduler"))
    PeriodicTask.objects.create(name="new", interval=IntervalSchedule.objects.create(every=1, period="days"))

    assert not [*health.overdue_schedules(later)]
    assert [*diagnosis.absences()] == ["No worker is running, so no task runs."]

    jobs.define("often", schedule=Cron("* * * * *"), steps=[jobs.Shell("true")])
    assert diagnosis.Obstacle.ONLY_ANOTHER_BEAT in diagnosis.absences()
    assert "tasks_app.beat.JobScheduler" in next(health.overdue_schedules(later))


@pytest.mark.once
@pytest.mark.parametrize("has_rows", [False, True])
def test_the_job_scheduler_fires_jobs_and_leaves_the_rest(start, monkeypatch, has_rows):
    start(has_rows=has_rows, hourly={"schedule": HOUR})
    jobs.define("job", schedule=Cron("0 * * * *"), steps=[jobs.Call(add, a=1)])
    monkeypatch.setattr("gc.freeze", lambda: None)

    scheduler = JobScheduler(current_app)
    scheduler.tick()
    recurrence.fire_due(now=db.now() + 2 * HOUR)
    scheduler.close()

    assert WorkerTask.objects.get().type == add.type


@pytest.mark.postgres
def test_two_beats_without_django_celery_beat_fire_each_slot_once(cluster, tmp_path):
    (tmp_path / "without_rows.py").write_text(TWO_BEATS)
    env = {
        "DJANGO_SETTINGS_MODULE": "without_rows",
        "PYTHONPATH": os.pathsep.join(map(str, [tmp_path, ROOT])),
    }
    cluster.beat(env=env)
    cluster.beat(env=env)
    wait_until(lambda: Beat.objects.count() == 2)
    calls = WorkerTask.objects.order_by("id").values_list("due_time", flat=True)
    so_far = calls.filter(name="asked").count()

    wait_until(lambda: calls.filter(name="asked").count() >= so_far + 4)

    assert calls.filter(name="overdue").count() == 1
    for name in "plain", "asked":
        times = list(calls.filter(name=name))
        assert 2 <= len(times) <= 2 + (times[-1] - times[0]).total_seconds() / 0.5
