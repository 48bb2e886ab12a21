"""Moving time on in a test. The database's clock cannot be set, so what waits for it is brought nearer.

A schedule knows the calendar, so its slots stay where they are, and firing is told a later time.
"""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from django.db.models import F, Min, QuerySet
from django.db.models.functions import Greatest, Now

from tasks_app.celery.periodic import declared
from tasks_app.celery.routes import app
from tasks_app.core import registry
from tasks_app.core.options import Moment
from tasks_app.engine import recurrence
from tasks_app.engine.database import db
from tasks_app.engine.gate import rates
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.importing import from_settings
from tasks_app.models import FutureTask, RecurrentTask, WorkerTask, WorkflowRun

# The time that was reached is kept in a bookmark, so that it goes with the test's other rows.
REACHED = {"type": "belfry.testing", "name": "clock"}
LEAST_STEP = timedelta(milliseconds=1)


def now() -> datetime:
    reached = RecurrentTask.objects.filter(**REACHED).values_list("last_execution_time", flat=True)
    return max(filter(None, [db.now(), *reached]))


def bring_nearer(step: timedelta) -> None:
    # No further than to now, or a task would expire for want of a worker that the test never had.
    FutureTask.objects.update(execution_time=Greatest(F("execution_time") - step, Now()))
    WorkerTask.objects.exclude(unique_key=None).update(due_time=F("due_time") - step)
    rates.advance_clock(step.total_seconds())
    WorkflowRun.objects.exclude(deadline=None).update(deadline=F("deadline") - step)


def moments_until(time: Moment | None) -> Iterator[None]:
    """Move from each moment at which something is due to the next, fire its slots, and yield."""
    registry.discover()
    from_settings.keep_in_step()
    app.finalize(auto=True)
    declared.store_entries()  # Without the clean-ups that a beat adds, which no test expects among its runs.
    moment = now()
    end = time if isinstance(time, datetime) else moment + timedelta(seconds=time or 0)
    if end < moment:
        raise InvalidInput(f"Time cannot go back from {moment} to {end}.")
    while True:
        RecurrentTask.objects.update_or_create({"last_execution_time": moment}, None, **REACHED)
        began = db.now()
        while recurrence.fire_due(now=moment):
            pass
        yield
        if moment >= end:
            return
        slot = _first(RecurrentTask.objects.all(), "next_execution_time", after=moment) or end
        waits = [max(each - db.now(), LEAST_STEP) for each in _ends_of_waits(began)]
        step = min(end - moment, slot - moment, *waits)
        bring_nearer(step)
        moment += step


def _ends_of_waits(after: datetime) -> Iterator[datetime]:
    """By the database's clock. What was due before, as in a paused queue, is not waiting for time."""
    rate = rates.next_expiry(after.timestamp())
    ends = (
        _first(FutureTask.objects.all(), "execution_time", after),
        datetime.fromtimestamp(rate, UTC) if rate else None,
    )
    return filter(None, ends)


def _first(
    rows: QuerySet[FutureTask] | QuerySet[RecurrentTask], column: str, after: datetime
) -> datetime | None:
    first: datetime | None = rows.filter(**{f"{column}__gt": after}).aggregate(first=Min(column))["first"]
    return first
