"""`tasks_app.testing` with schedules, Celery's calls, batches and limits, through its pytest fixture."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from celery import chord, current_app
from celery.backends.base import DisabledBackend
from django.db import transaction
from django_celery_beat.models import CrontabSchedule, PeriodicTask

from tasks_app import Batch, Concurrency, Rate, current_task, jobs
from tasks_app.core.celery_internals import forget_backend, project_app
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.models import Queue
from tasks_app.pytest_plugin import belfry  # noqa: F401
from tasks_app.schedules import Cron, Every
from tests.sample.adopted import plus, total
from tests.sample.basics import add, come_back, echo, fail
from tests.sample.batched import charge, finished
from tests.sample.flow_control import work
from tests.sample.flows import patient

# ruff: noqa: F811


def results(runs):
    return [run.result for run in runs]


def test_each_slot_fires_in_order_with_the_tasks_that_fall_due_between(belfry):
    hourly = Every("1h", start=belfry.now() + timedelta(minutes=10))
    job = jobs.define("hourly", schedule=hourly, steps=[jobs.Call(echo, value="slot")])
    first_slot = job.next_run_at
    echo.using(run_after=first_slot + timedelta(minutes=30)).enqueue("between")

    assert results(belfry.advance(first_slot - timedelta(seconds=1))) == []
    assert results(belfry.advance("2h")) == ["slot", "between", "slot"]
    assert results(belfry.advance("1s")) == ["slot"]
    assert sorted(job.runs.values_list("slot", flat=True)) == [
        first_slot + timedelta(hours=n) for n in range(3)
    ]


def test_the_calendar_moves_on(belfry):
    job = jobs.define("monthly", schedule=Cron("0 9 L * *", tz="UTC"), steps=[jobs.Call(add, a=1)])
    year = belfry.now().year + 1
    belfry.advance(datetime(year, 1, 1, tzinfo=UTC))

    assert len(belfry.advance(datetime(year, 4, 1, tzinfo=UTC))) == 3
    assert job.runs.latest("slot").slot == datetime(year, 3, 31, 9, tzinfo=UTC)
    with pytest.raises(InvalidInput, match="cannot go back"):
        belfry.advance(datetime(year, 1, 1, tzinfo=UTC))


def test_rows_and_the_beat_schedule_fire_too(belfry, monkeypatch):
    entry = {"task": plus.name, "schedule": timedelta(hours=10), "args": (1, 2)}
    monkeypatch.setitem(current_app.conf.beat_schedule, "sum", entry)
    daily = CrontabSchedule.objects.create(minute="0", hour=(belfry.now().hour + 12) % 24)
    PeriodicTask.objects.create(name="daily", task=echo.type, crontab=daily)

    assert sorted(run.name for run in belfry.advance("1d")) == ["daily", "sum", "sum"]


def test_waits_that_follow_each_other_all_end(belfry):
    retried, celerys = come_back.enqueue(3600, times=3), plus.apply_async((1, 2), countdown=9000)
    flow = patient.start({"seconds": 7200, "on_deadline": "continue"})

    belfry.advance("179m")
    assert (retried.status, celerys.state, flow.status) == ("scheduled", "SUCCESS", "done")
    assert results(belfry.advance("1m")) == [4]


def test_limits_open_when_their_time_comes(belfry):
    limited = work.using(limits=[Rate(2, "1h"), Concurrency(1)])
    limited.enqueue_many({"value": number} for number in range(7))
    for edit in "ab":
        echo.using(unique="document", debounce="10m").enqueue(edit)

    assert results(belfry.advance("9m")) == [0, 1]
    assert results(belfry.advance("2h")) == ["b", 2, 3, 4, 5]


def test_a_paused_queue_does_not_hold_time_up(belfry):
    Queue.objects.create(name="slow", paused=True)
    echo.using(queue="slow", run_after=60).enqueue()
    assert belfry.advance("1d") == []


def test_a_canvas_and_a_batch_run_to_their_ends(belfry):
    result = (chord([plus.s(1, 1), plus.s(2, 2)], total.s()) | plus.s(10)).delay()
    with Batch("billing", on_finish=finished) as batch:
        charge.using(batch=batch).enqueue(1)
    belfry.assert_enqueued(plus, 2, 2)

    belfry.run_due()

    assert (result.get(timeout=0), batch.counts.succeeded, batch.status) == (16, 1, "succeeded")
    belfry.assert_not_enqueued(finished)


def test_no_rollback_is_logged_in_a_test_that_ends_with_one(belfry, caplog):
    with transaction.atomic():
        plus.delay(1, 2)
        transaction.set_rollback(True)
    assert "rollback dropped" not in caplog.text


@pytest.mark.once
def test_calls_are_stored_although_the_settings_of_the_tests_are_eager(settings, request, db):
    settings.CELERY_TASK_ALWAYS_EAGER = True
    forget_backend(project_app())
    assert (plus.delay(1, 2).result, type(current_app.backend)) == (3, DisabledBackend)

    testing = request.getfixturevalue("belfry")

    result = plus.delay(1, 2)
    testing.assert_enqueued(plus, 1, 2)
    testing.run_due()
    assert result.get(timeout=0) == 3


@pytest.mark.once
def test_a_task_that_asks_about_itself_can_be_called(belfry):
    with belfry.as_task(fail, attempt=3, headers={"tenant": 7}) as task:
        assert fail(until_attempt=3) == 3
        current_task().publish_output("Half way.")
        assert (current_task().type, current_task().headers) == (fail.type, {"tenant": 7})

    slot = datetime(2027, 3, 1, 9, tzinfo=ZoneInfo("Europe/Berlin"))
    with belfry.as_task(echo, slot=slot):
        assert (current_task().slot, current_task().slot.hour) == (slot, 9)
    assert task.output == "Half way."
    with pytest.raises(WrongState):
        current_task()
