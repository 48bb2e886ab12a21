"""What the claim checks by the clock: Celery's evenly spaced `rate_limit`, and `expires`."""

import time
from datetime import timedelta
from itertools import pairwise
from statistics import median

import pytest
from django.db.models import F
from django.utils import timezone

from tasks_app import Rate, scheduler_db
from tasks_app.engine.gate import overrides, rates
from tasks_app.engine.tasks import permits, task_locks
from tasks_app.models import FutureTask, TaskRun, WorkerTask
from tasks_app.testing import run_due
from tests.sample.basics import add, echo
from tests.sample.flow_control import timed
from tests.support import journal
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db

HOUR = timedelta(hours=1)


def test_expiry_counts_from_when_a_future_task_was_due():
    handle = echo.using(run_after=HOUR, expires=60).enqueue()
    FutureTask.objects.update(execution_time=F("execution_time") - 2 * HOUR)

    assert [run.error for run in run_due()] == ["Expired before a worker could start it."]
    assert handle.status == "cancelled"


def test_neither_a_time_that_was_past_nor_a_test_s_leap_makes_a_task_expire():
    echo.using(run_after=timezone.now() - HOUR, expires=60).enqueue()
    assert [run.status for run in run_due()] == ["succeeded"]
    echo.using(run_after=HOUR, expires=60).enqueue()
    assert [run.status for run in run_due(after=5 * HOUR)] == ["succeeded"]


def test_a_lock_by_hand_passes_the_same_gate():
    overrides.set_pace(add.type, 3600)
    stale, (first, second) = echo.using(expires=60).enqueue(), add.enqueue_many([{"a": 1}] * 2)
    WorkerTask.objects.update(due_time=F("due_time") - HOUR)

    assert [scheduler_db.task_lock(each.id, 1, 1) for each in (stale, first, second)] == [False, True, False]
    assert [each.status for each in (stale, first, second)] == ["cancelled", "running", "waiting"]


def test_cancelled_tasks_keep_no_turns():
    overrides.set_pace(echo.type, 3600)
    handles = echo.enqueue_many([{}] * 20)
    assert len(run_due()) == 1
    for handle in handles:
        handle.cancel()

    next_one = echo.enqueue()

    assert run_due(after=timedelta(minutes=50)) == []
    assert [run.task_id for run in run_due(after=timedelta(minutes=10))] == [next_one.id]


def test_a_pace_is_changed_and_lifted_while_tasks_wait():
    echo.enqueue_many([{}] * 10)
    counts = []
    for seconds in (3600, 3600, 60, None):
        overrides.set_pace(echo.type, seconds)
        counts.append(len(run_due()))

    assert counts == [1, 0, 1, 8]


def test_a_start_that_is_late_asks_again_and_gets_more_time(monkeypatch):
    lock, time_to_start, claims = task_locks.lock, rates.time_to_start, []

    def commit_slowly(*arguments, **named):
        claims.append(time.sleep(0.05))
        return lock(*arguments, **named)

    monkeypatch.setattr(task_locks, "lock", commit_slowly)
    monkeypatch.setattr(permits.StartMargin, "seconds", 0)
    # A slow round trip would earn the first claim more time than it loses.
    monkeypatch.setattr(rates, "time_to_start", lambda window, round_trip: time_to_start(window, 0))
    handle = echo.using(limits=[Rate(1, "100ms")]).enqueue()

    [run] = wait_until(run_due)

    assert len(claims) > 1
    assert (run.task_id, run.attempt, TaskRun.objects.count()) == (handle.id, 1, 1)


@pytest.mark.quick_on_sqlite
def test_workers_space_starts_evenly_between_them(cluster):
    overrides.set_pace(timed.type, 0.1)
    cluster.worker(concurrency=2)
    enqueued_at = time.monotonic()
    timed.enqueue_many([{}] * 15)

    wait_until(lambda: TaskRun.objects.count() == 15)

    # A stall can only delay a body. So none is ahead of the pace, and most gaps between them are whole.
    bodies = sorted(entry.at for entry in journal.entries("start"))
    assert min(at - enqueued_at - 0.1 * place for place, at in enumerate(bodies)) > -rates.PACE_LEAD_SECONDS
    assert median(later - earlier for earlier, later in pairwise(bodies)) > 0.08
    starts = journal.entries("timed")
    assert (
        min(later - earlier for earlier, later in pairwise(sorted(each.earliest for each in starts))) > 0.099
    )
    assert min(each.began - each.earliest for each in starts) > -rates.PACE_LEAD_SECONDS - 0.001
    assert {run.attempt for run in TaskRun.objects.all()} == {1}
