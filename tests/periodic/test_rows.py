"""django-celery-beat's rows and CELERY_BEAT_SCHEDULE under Belfry's scheduler."""

import json
from datetime import timedelta
from decimal import Decimal
from itertools import count

import pytest
import time_machine
from celery import current_app
from celery.beat import BeatLazyFunc, Scheduler
from celery.schedules import crontab
from django.db.models import F
from django.utils import timezone
from django_celery_beat.models import ClockedSchedule, CrontabSchedule, IntervalSchedule, PeriodicTask
from django_celery_beat.schedulers import ModelEntry

from tasks_app import TaskHandle, jobs, notifications
from tasks_app.celery.periodic import bookmarks, declared
from tasks_app.engine import recurrence
from tasks_app.engine.database import db
from tasks_app.models import RecurrentTask, TaskRun, Worker, WorkerTask
from tasks_app.operations.maintenance import misfits
from tasks_app.worker import inline
from tests.sample import adopted
from tests.sample.basics import add
from tests.support import journal
from tests.support.statements import round_trips
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("transactional_db")

HOUR = timedelta(hours=1)


def hourly():
    return IntervalSchedule.objects.get_or_create(every=1, period="hours")[0]


def overdue(name="row", task=adopted.describe_request.name, **fields):
    """An hourly row that django-celery-beat last ran five hours ago."""
    fields = {"interval": hourly(), "last_run_at": timezone.now() - 5 * HOUR, **fields}
    return PeriodicTask.objects.create(name=name, task=task, **fields)


def fire():
    bookmarks.review_all()
    recurrence.fire_all_due()


def fire_and_run():
    fire()
    inline.run_due()


def test_missed_slots_fire_once_with_the_row_s_arguments_and_queue():
    row = overdue(args='[1, "a"]', kwargs='{"b": 2}', headers='{"tenant": "x"}', queue="reports")
    overdue("recent", last_run_at=timezone.now() - HOUR / 2)
    fire_and_run()
    fire_and_run()

    run = TaskRun.objects.get()
    assert (run.type, run.name, run.queue, run.owner_id) == (row.task, "row", "reports", row.pk)
    assert (run.result["args"], run.result["kwargs"]) == ([1, "a"], {"b": 2})
    assert run.result["headers"] == {"tenant": "x", "periodic_task_name": "row", "celery_beat_task": True}


def test_a_bookmark_that_has_moved_comes_due_again():
    overdue(interval=IntervalSchedule.objects.create(every=20_000, period="microseconds"))
    overdue("another")

    wait_until(lambda: fire() or WorkerTask.objects.filter(name="row").count() >= 3)


def test_switching_back_or_a_stale_save_repeats_nothing():
    stale = overdue(total_run_count=4)
    assert ModelEntry(stale).is_due().is_due
    fire()

    row = PeriodicTask.objects.get()
    assert row.total_run_count == 5
    assert not ModelEntry(row).is_due().is_due
    assert RecurrentTask.objects.get().next_execution_time == row.last_run_at + HOUR

    stale.save()
    fire()
    assert WorkerTask.objects.count() == 1


@pytest.mark.once
def test_a_row_may_name_a_belfry_task():
    overdue(task=add.type, args="[1]", kwargs='{"b": 2}', queue="celery")
    fire_and_run()

    assert TaskRun.objects.values_list("result", "queue").get() == (3, "default")


def test_one_off_and_clocked_rows_fire_once_and_are_disabled():
    past, future = (ClockedSchedule.objects.create(clocked_time=timezone.now() + n * HOUR) for n in (-1, 1))
    overdue("interval", one_off=True)
    overdue("clocked", one_off=True, interval=None, clocked=past, last_run_at=None)
    overdue("later", one_off=True, interval=None, clocked=future, last_run_at=None)
    overdue("ran before the switch", one_off=True, interval=None, clocked=past, total_run_count=1)
    fire()
    fire()

    assert sorted(WorkerTask.objects.values_list("name", flat=True)) == ["clocked", "interval"]
    assert PeriodicTask.objects.get(enabled=True).name == "later"


def test_expiry_ends_a_row_and_a_task_that_waited_too_long():
    overdue("over", expires=timezone.now() - HOUR)
    overdue("stale", expire_seconds=3600)
    overdue("stale sum", add.type, args="[1]", expire_seconds=3600)
    overdue("patient", expires=timezone.now() + 9 * HOUR)
    fire()
    WorkerTask.objects.update(due_time=F("due_time") - 2 * HOUR)
    with time_machine.travel(timezone.now() + 2 * HOUR):
        fire_and_run()

    assert dict(TaskRun.objects.exclude(name=None).values_list("name", "status")) == {
        "stale": "cancelled",
        "stale sum": "cancelled",
        "patient": "succeeded",
    }
    assert PeriodicTask.objects.get(enabled=False).name == "over"


def test_changes_that_announce_nothing_are_followed(monkeypatch):
    monkeypatch.setattr(bookmarks, "PAGE_ROWS", 2)
    recently = timezone.now() - HOUR / 2
    PeriodicTask.objects.bulk_create(
        PeriodicTask(name=name, task=add.type, args="[1]", interval=hourly(), last_run_at=recently)
        for name in "abcde"
    )
    fire()
    assert (RecurrentTask.objects.count(), WorkerTask.objects.count()) == (5, 0)

    IntervalSchedule.objects.update(every=10, period="minutes")
    PeriodicTask.objects.filter(name="a").update(enabled=False, name="off")
    PeriodicTask.objects.filter(name__in="be").delete()
    fire()
    assert sorted(WorkerTask.objects.values_list("name", flat=True)) == ["c", "d"]
    assert sorted(each.name.split()[0] for each in RecurrentTask.objects.all()) == ["c", "d", "off"]


@pytest.mark.once
def test_a_row_that_was_just_disabled_does_not_fire():
    overdue()
    bookmarks.review_all()
    PeriodicTask.objects.update(enabled=False)
    recurrence.fire_due()

    assert not WorkerTask.objects.exists()


@pytest.mark.once
def test_an_idle_beat_reads_one_page_and_hurries_only_after_a_change(monkeypatch):
    for name, value in {"PAGE_ROWS": 2, "LOOK_SECONDS": 0, "PAGE_SECONDS": 3600}.items():
        monkeypatch.setattr(bookmarks, name, value)
    rows = [overdue(str(number)) for number in range(7)]
    watcher = bookmarks.Watcher()
    for marked in (2, 4, 6, 7):
        watcher.keep_up()
        assert (RecurrentTask.objects.count(), watcher.is_behind) == (marked, marked < 7)

    with round_trips() as queries:
        watcher.keep_up()
    assert len(queries) == 1

    rows[-1].delete()
    for _ in range(4):
        watcher.keep_up()
    assert RecurrentTask.objects.count() == 6


@pytest.mark.once
def test_a_suspension_skips_slots_but_holds_one_off_rows():
    overdue("skipped")
    overdue("held", one_off=True)
    recurrence.suspend()
    fire()
    assert not WorkerTask.objects.exists()

    recurrence.resume()
    fire()
    assert WorkerTask.objects.get().name == "held"


@pytest.mark.postgres
def test_a_row_in_somebody_s_transaction_stops_no_other(backend):
    overdue("held")
    overdue("free")
    with backend.postgres.session() as other:
        other.execute("BEGIN")
        other.execute("UPDATE django_celery_beat_periodictask SET description = 'x' WHERE name = 'held'")
        fire()
        assert WorkerTask.objects.get().name == "free"
        other.execute("COMMIT")
    fire()
    assert WorkerTask.objects.count() == 2


@pytest.mark.once
def test_a_broken_row_is_on_record_and_stops_no_other():
    overdue("sound")
    overdue("json", args="[1,")
    overdue("shape", kwargs="[1]")
    overdue("minute", interval=None, crontab=CrontabSchedule.objects.create(minute="61"))
    overdue("misfit", task=add.type)
    overdue("shell", task=jobs.Shell.task_type, kwargs='{"command": "true"}')
    fire_and_run()
    fire_and_run()

    errors = dict(TaskRun.objects.values_list("name", "error"))
    assert TaskRun.objects.count() == 6
    assert errors["sound"] == ""
    assert errors["json"].startswith("The periodic task 'json' cannot run: Its args are not a JSON list")
    assert "Its kwargs are not a JSON dict" in errors["shape"]
    assert "61" in errors["minute"]
    assert "needs the argument 'a'" in errors["misfit"]
    assert "only a job may run it" in errors["shell"]


@pytest.mark.once
def test_a_failure_is_mailed_under_the_row_s_name_and_can_be_retried(settings, smtp):
    settings.SCHEDULER_JOB_FAILURE_EMAIL_TO = ["ops@example.com"]
    overdue("bad sums", task=adopted.double.name, args="[null]")
    overdue("good sums", task=adopted.double.name, args="[1]")
    fire_and_run()
    notifications.send_pending()

    [mail] = smtp.messages
    assert "bad sums" in mail["Subject"]
    assert TaskHandle(TaskRun.objects.get(status="failed").task_id).retry().status == "waiting"


@pytest.mark.once
def test_the_beat_schedule_setting_becomes_rows(monkeypatch):
    schedule = {
        "broken": {"task": "x", "schedule": "never"},
        "nightly": {"task": "x", "schedule": crontab("0", "3"), "options": {"queue": "q", "expires": 1.5}},
        "often": {"task": adopted.reprs.name, "schedule": 3600, "args": (Decimal("1.5"),)},
    }
    monkeypatch.setitem(current_app.conf.changes, "CELERY_BEAT_SCHEDULE", schedule)
    declared.store_beat_schedule()
    PeriodicTask.objects.filter(name="often").update(date_changed=timezone.now() - 2 * HOUR)
    declared.store_beat_schedule()  # A restart does not postpone the first run.
    fire_and_run()

    nightly = PeriodicTask.objects.get(name="nightly")
    assert (nightly.crontab.hour, nightly.queue, nightly.expire_seconds) == ("3", "q", 2)
    assert TaskRun.objects.get(name="often").result == ["(Decimal('1.5'),)", "{}"]
    assert PeriodicTask.objects.count() == 2


def test_a_row_stops_when_its_entry_is_removed_and_no_other_does(monkeypatch):
    def enabled_after_a_start_with(*names):
        schedule = {name: {"task": adopted.reprs.name, "schedule": 3600} for name in names}
        monkeypatch.setitem(current_app.conf.changes, "CELERY_BEAT_SCHEDULE", schedule)
        declared.store_beat_schedule()
        return set(PeriodicTask.objects.filter(enabled=True).values_list("name", flat=True)) - {"by hand"}

    by_hand = overdue("by hand")
    assert enabled_after_a_start_with("a", "b", "paused") == {"a", "b", "paused"}
    PeriodicTask.objects.filter(name="paused").update(enabled=False)
    with monkeypatch.context() as patch:
        patch.setattr(current_app._get_current_object(), "main", "another app")
        assert enabled_after_a_start_with() == {"a", "b"}

    assert enabled_after_a_start_with("a") == {"a"}
    assert enabled_after_a_start_with("a", "b", "paused") == {"a", "b"}
    assert enabled_after_a_start_with("a") == {"a"}
    PeriodicTask.objects.filter(name="b").update(enabled=True)  # From now on it is the operator's.
    assert enabled_after_a_start_with("a") == {"a", "b"}
    by_hand.refresh_from_db()
    assert by_hand.enabled


@pytest.mark.once
def test_rows_that_fire_together_keep_their_own_routes(monkeypatch):
    monkeypatch.setattr(current_app.amqp.router, "routes", [lambda _, args, *__, **___: {"queue": args[0]}])
    overdue("a", args='["north"]')
    overdue("b", args='["south"]')
    overdue("c", args='["south"]', queue="west")
    overdue("d", args='["south"]', queue="west")
    fire()

    queues = dict(WorkerTask.objects.values_list("name", "queue"))
    assert queues == {"a": "north", "b": "south", "c": "west", "d": "west"}


@pytest.mark.once
def test_publishing_needs_no_worker_of_the_default_queue():
    Worker.objects.create(id="any", host="here", pid=1, queues=["mail"])
    overdue(task="other.project.task")
    fire()

    assert WorkerTask.objects.get().queue == "mail"


@pytest.mark.postgres
def test_two_beats_fire_each_slot_once_and_publish_what_is_unknown(cluster):
    cluster.worker(concurrency=1, queues="celery")
    cluster.beat()
    cluster.beat()
    for number in range(30):
        overdue(f"row {number}", adopted.note.name, args=json.dumps([f"row {number}"]))
    overdue("foreign", "other.project.task", args="[1]", queue="theirs", expire_seconds=600)
    second = IntervalSchedule.objects.create(every=1, period="seconds")
    overdue("pulse", adopted.note.name, args='["pulse"]', interval=second)

    journal.wait_for("pulse", 2)
    wait_until(lambda: TaskRun.objects.exclude(name="pulse").count() >= 31)

    fired = sorted(entry.event for entry in journal.entries() if entry.event != "pulse")
    assert fired == sorted(f"row {number}" for number in range(30))
    assert set(PeriodicTask.objects.exclude(name="pulse").values_list("total_run_count", flat=True)) == {1}
    with current_app.connection_for_read() as broker, broker.SimpleQueue("theirs", no_ack=True) as queue:
        message = queue.get(timeout=30)
    assert (message.headers["task"], message.payload[0]) == ("other.project.task", [1])
    assert TaskRun.objects.values_list("status", "result").get(name="foreign") == (
        "forwarded",
        message.headers["id"],
    )
    assert message.headers["expires"]


def declare(monkeypatch, **entries):
    schedule = {name: {"task": adopted.describe_request.name, **entry} for name, entry in entries.items()}
    monkeypatch.setitem(current_app.conf.changes, "CELERY_BEAT_SCHEDULE", schedule)
    declared.store_beat_schedule()


@pytest.mark.once
def test_a_slot_goes_through_the_task_s_own_apply_async():
    overdue("first", adopted.sync_stock.name)
    overdue("second", adopted.sync_stock.name)
    fire()

    assert (len(journal.entries("asked")), WorkerTask.objects.count()) == (2, 1)


@pytest.mark.once
def test_entries_keep_their_ranges_and_parts_of_seconds(monkeypatch):
    entries = {"range": crontab("0", range(7, 10)), "list": crontab([5], [1, 13]), "half": 0.5, "more": 1.5}
    declare(monkeypatch, **{name: {"schedule": schedule} for name, schedule in entries.items()})

    stored = {row.name: row.schedule for row in PeriodicTask.objects.all()}
    assert (stored["range"].hour, stored["list"].hour, stored["list"].minute) == ({7, 8, 9}, {1, 13}, {5})
    assert (stored["half"].seconds, stored["more"].seconds) == (0.5, 1.5)


@pytest.mark.once
def test_an_entry_keeps_all_its_options_and_its_first_last_run(monkeypatch):
    options = {"time_limit": 7, "link": adopted.note.si("linked")}
    entry = {"schedule": 3600, "options": options, "last_run_at": timezone.now() - 2 * HOUR}
    for _ in range(2):
        declare(monkeypatch, hourly=entry)
        fire_and_run()

    assert TaskRun.objects.get(name="hourly").options["timeout"] == 7
    assert len(journal.entries("linked")) == 1


@pytest.mark.once
def test_lazy_arguments_are_worked_out_for_each_slot_as_by_celery_s_own_beat(monkeypatch):
    def entry():
        kwargs = {"price": BeatLazyFunc(Decimal, "1.50"), "plain": 2}
        return {"schedule": 3600, "args": ("a", BeatLazyFunc(next, count())), "kwargs": kwargs}

    declare(monkeypatch, lazy=entry())
    celerys = Scheduler(current_app, lazy=True)
    its_entry = celerys.Entry("lazy", adopted.describe_request.name, app=current_app, **entry())
    for _ in range(2):
        PeriodicTask.objects.update(last_run_at=timezone.now() - 2 * HOUR)
        fire()
        celerys.apply_async(its_entry, advance=False)
    inline.run_due()

    runs = TaskRun.objects.order_by("task_id")
    calls = [(run.result["args"], run.result["kwargs"]) for run in runs]
    assert [args for args, _ in calls] == [["a", 0], ["a", 0], ["a", 1], ["a", 1]]
    assert calls[0::2] == calls[1::2]


def test_a_lazy_argument_that_cannot_be_had_fails_its_row_alone(monkeypatch):
    functions = {"broken": BeatLazyFunc(db.query, "SELECT nonsense"), "sound": BeatLazyFunc(int, "7")}
    due = {"task": add.type, "schedule": 3600, "last_run_at": timezone.now() - 2 * HOUR}
    declare(monkeypatch, **{name: {**due, "args": [function]} for name, function in functions.items()})
    overdue("copy", add.type, args=PeriodicTask.objects.get(name="sound").args)
    assert not list(misfits.of_periodic_rows())
    fire_and_run()

    runs = {run.name: run for run in TaskRun.objects.all()}
    assert runs["sound"].result == 7
    assert "nonsense" in runs["broken"].error
    assert "no BeatLazyFunc for its argument 0" in runs["copy"].error


@pytest.mark.once
def test_a_backdated_last_run_makes_the_row_due():
    overdue()
    fire()
    PeriodicTask.objects.update(last_run_at=timezone.now() - 2 * HOUR)
    fire()
    fire()

    assert WorkerTask.objects.count() == 2


@pytest.mark.once
def test_a_crontab_slot_past_the_starting_deadline_is_skipped(monkeypatch):
    monkeypatch.setitem(current_app.conf.changes, "CELERY_BEAT_CRON_STARTING_DEADLINE", 120)
    two_hours_ago = CrontabSchedule.objects.create(minute="0", hour=str((timezone.now() - 2 * HOUR).hour))
    overdue("late", interval=None, crontab=two_hours_ago)
    overdue("in time", interval=None, crontab=CrontabSchedule.objects.create())
    fire()

    assert WorkerTask.objects.get().name == "in time"


@pytest.mark.once
def test_the_admin_lists_and_runs_tasks_of_both_kinds(admin_client):
    rows = [overdue("celery's"), overdue("belfry's", add.type, args="[1]")]
    pages = "/admin/django_celery_beat/periodictask/"
    admin_client.post(pages, {"action": "run_tasks", "_selected_action": [row.pk for row in rows]})

    assert sorted(WorkerTask.objects.values_list("name", flat=True)) == ["belfry's", "celery's"]
    form = admin_client.get(f"{pages}add/").text
    assert all(f'<option value="{row.task}"' in form for row in rows)
    assert '<option value="belfry.' not in form
