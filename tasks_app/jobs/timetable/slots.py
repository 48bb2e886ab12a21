"""A job's schedule, and which of its overdue slots run or are skipped. Nothing here touches the database."""

from datetime import datetime, timedelta
from functools import lru_cache
from typing import NamedTuple

from django.conf import settings

from tasks_app.core import codec
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.recurrence import Tick
from tasks_app.exceptions import InvalidInput
from tasks_app.models import JobRun
from tasks_app.models.jobs import Definition, Missed
from tasks_app.schedules import Schedule
from tasks_app.schedules.errors import MissingExtra
from tasks_app.schedules.wallclock import TICK

MAX_CATCH_UP = 100
# How late a slot may be found and still be on time: by a scheduler that is busy, and by one that was away.
GRACE = timedelta(minutes=1)
GRACE_AFTER_ABSENCE = timedelta(seconds=5)
GOLDEN_RATIO = (1 + 5**0.5) / 2
NO_OFFSET = timedelta()


class Stretch(NamedTuple):
    reason: str
    first: datetime
    last: datetime
    slots: int = 1


class Plan(NamedTuple):
    skipped: tuple[Stretch, ...]
    to_run: tuple[datetime, ...]
    last_slot: datetime | None
    next_slot: datetime | None


@lru_cache(maxsize=4096)
def schedule_from(text: str) -> Schedule:
    try:
        return Schedule.from_json(codec.decode(text))
    except MissingExtra:
        raise
    except ValueError as error:
        raise InvalidInput(f"The job's schedule is damaged: {error}") from None


def schedule_of(definition: Definition) -> Schedule:
    return schedule_from(as_json(definition.schedule))


def zone_of(definition: Definition) -> str:
    """The zone in which the job's slots are read."""
    try:
        return schedule_of(definition).zone or settings.TIME_ZONE
    except InvalidInput:
        return settings.TIME_ZONE


def has_slots(job: Definition) -> bool:
    return isinstance(job.schedule, dict) and job.schedule.get("kind") not in ("manual", "autorun", "after")


def offset(job_id: int, spread: float | None) -> timedelta:
    """How long after each slot a job starts. Multiples of the golden ratio fill a range evenly."""
    return timedelta(milliseconds=int(spread * 1000 * (job_id * GOLDEN_RATIO % 1))) if spread else NO_OFFSET


def as_seen_by(job_id: int, late_by: timedelta, tick: Tick) -> Tick:
    """The tick by the clock of a job, which its offset sets back."""
    until = None if job_id in tick.exempt_jobs else tick.suspended_until
    return Tick(tick.now - late_by, until and until - late_by)


def plan(schedule: Schedule, missed: str, first_unhandled: datetime, tick: Tick) -> Plan:
    now, since = tick.now, first_unhandled - TICK
    latest = schedule.previous(now)
    if latest is None or latest <= since:
        return Plan((), (), None, schedule.next_after(now))
    skipped = []
    if tick.suspended_until and tick.suspended_until > since:
        until = min(tick.suspended_until, now)
        skipped.append(stretch(schedule, JobRun.SkipReason.SUSPENDED, since, until))
        since = until
    most = MAX_CATCH_UP if missed == Missed.ALL else 2
    newest = [latest] if latest == first_unhandled else schedule.past(now, most)
    to_run = _to_run(missed, [slot for slot in newest if slot > since], now)
    if schedule.has_ended(now - GRACE):
        to_run = ()  # Nothing catches up after the end that a schedule was given.
    skipped.append(stretch(schedule, JobRun.SkipReason.MISSED, since, to_run[0] - TICK if to_run else now))
    return Plan(tuple(filter(None, skipped)), to_run, latest, schedule.next_after(now))


def _to_run(missed: str, newest: list[datetime], now: datetime) -> tuple[datetime, ...]:
    if missed == Missed.ALL:
        return tuple(reversed(newest))
    grace = GRACE if len(newest) == 1 else GRACE_AFTER_ABSENCE
    return tuple(slot for slot in newest[:1] if missed == Missed.LATEST or now - slot <= grace)


def stretch(schedule: Schedule, reason: str, after: datetime, until: datetime) -> Stretch | None:
    if until <= after or (first := schedule.next_after(after)) is None or first > until:
        return None
    return Stretch(reason, first, schedule.previous(until) or first, schedule.count_between(after, until))
