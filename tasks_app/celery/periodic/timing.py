"""When a row is due, with the meaning that django-celery-beat gives its fields, and when an entry is."""

from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import Any

from celery import schedules
from django.conf import settings

from tasks_app.celery.periodic.rows import Row
from tasks_app.celery.routes import app
from tasks_app.schedules import Cron, InvalidSchedule
from tasks_app.schedules.wallclock import TICK

# Computed again from just after it, a solar event can come out a moment later and so fire twice.
_SOLAR_MARGIN = timedelta(minutes=1)
_CRONTAB_SIZES = {"minute": 60, "hour": 24, "day_of_week": 7, "day_of_month": 31, "month_of_year": 12}
_LIBRARIES = ("celery.", "django_celery_beat.")

Successor = Callable[[datetime], datetime | None]  # The first slot after a moment.


def next_look(row: Row, passed: datetime | None) -> datetime | None:
    """Return when the row next needs a beat: to fire, or to be disabled."""
    if not row.enabled:
        return None
    if is_spent(row):
        return datetime.fromtimestamp(0, UTC)
    return min(filter(None, (next_slot(row, passed), row.expires)), default=None)


def note(row: Row, earlier: str | None) -> str | None:
    """What a bookmark remembers of its row, in order to tell a backdated last run from a stale `save()`."""
    return f"{row.total_run_count} {row.last_run_at.timestamp()}" if row.last_run_at else earlier


def noted_run(noted: str | None) -> datetime | None:
    return datetime.fromtimestamp(float(noted.split()[1]), UTC) if noted else None


def passed(row: Row, by_bookmark: datetime | None, noted: str | None) -> datetime | None:
    """Return up to when the slots are done. A stale `save()` also sets back the count of runs."""
    if noted and row.last_run_at:
        count, last_run = map(float, noted.split())
        if row.total_run_count >= count and row.last_run_at.timestamp() < last_run - 0.001:
            return None
    return by_bookmark


def is_too_late(row: Row, now: datetime) -> bool:
    return bool(row.crontab_id) and is_past_deadline(_successor(row), now)


def is_past_deadline(after: Successor, now: datetime) -> bool:
    """Whether even the latest slot of a crontab is past Celery's `beat_cron_starting_deadline`."""
    if (deadline := app.conf.beat_cron_starting_deadline) is None:
        return False
    in_time = after(now - timedelta(seconds=deadline) - TICK)
    return in_time is None or in_time > now


def is_spent(row: Row) -> bool:
    """django-celery-beat disables a one-off row only some time after its run."""
    return bool(row.one_off and row.total_run_count)


def next_slot(row: Row, passed: datetime | None) -> datetime | None:
    """Return the first slot after the last run. A stale `save()` cannot undo what the bookmark `passed`."""
    ran: datetime | None = max(filter(None, (row.last_run_at, passed)), default=None)
    start: datetime | None = row.start_time
    if row.clocked_id:
        moment: datetime = max(row.clocked.clocked_time, start or row.clocked.clocked_time)
        return moment if row.one_off or not ran or ran < moment else None
    after = _successor(row)
    if row.last_run_at is None:
        if start and (ran is None or ran < start):
            return _first_from(row, start)
        return after(max(filter(None, (ran, row.date_changed))) + _margin(row, ran))
    slot = after((ran or row.last_run_at) + _margin(row, ran))
    return _first_from(row, start) if slot and start and slot < start else slot


def _margin(row: Row, ran: datetime | None) -> timedelta:
    return _SOLAR_MARGIN if row.solar_id and ran else timedelta(0)


def _first_from(row: Row, start: datetime) -> datetime | None:
    return start if row.interval_id else _successor(row)(start - TICK)


def decides_for_itself(schedule: object) -> bool:
    """Whether a subclass of Celery's schedules has changed when it is due, which no row could hold."""
    usual = next((kind for kind in type(schedule).__mro__ if kind.__module__.startswith(_LIBRARIES)), None)
    methods = "is_due", "remaining_estimate"
    return any(getattr(type(schedule), name, None) is not getattr(usual, name, None) for name in methods)


def successor_of(schedule: Any) -> Successor | None:
    """For a plain interval or crontab, the slots that its row would have. Any other must be asked."""
    if decides_for_itself(schedule) or schedule.nowfun:
        return None
    if isinstance(schedule, schedules.crontab):
        return _crontab(schedule.tz, *crontab_words(schedule).values())
    if isinstance(schedule, schedules.schedule) and not schedule.relative:
        return _every(timedelta(seconds=schedule.seconds))
    return None


def _every(period: timedelta) -> Successor:
    if period <= timedelta(0):
        raise InvalidSchedule(f"The interval of {period.total_seconds():g} seconds is not longer than zero.")
    return lambda moment: moment + period


def _successor(row: Row) -> Successor:
    if interval := row.interval:
        return _every(timedelta(**{interval.period: interval.every}))
    if crontab := row.crontab:
        zone = crontab.timezone if getattr(settings, "DJANGO_CELERY_BEAT_TZ_AWARE", True) else app.timezone
        fields = crontab.minute, crontab.hour, crontab.day_of_week, crontab.day_of_month
        return _crontab(zone, *fields, crontab.month_of_year)
    if solar := row.solar:
        return lambda moment: _solar_event(solar.event, solar.latitude, solar.longitude, moment)
    raise InvalidSchedule("It has no interval, crontab, solar or clocked schedule.")


@lru_cache(maxsize=4096)
def _crontab(zone: tzinfo, *fields: str) -> Successor:
    """Celery reads the fields. Unlike cron, it wants both the day of the month and the weekday to match."""
    parsed: Any = schedules.crontab(*fields)
    words = "{minute} {hour} {day_of_month} {month_of_year} *".format_map(crontab_words(parsed))
    on_any_weekday = Cron(words, tz=zone)

    @lru_cache(maxsize=2)  # Rows that fire together have the same last run, and then the same next one.
    def after(moment: datetime) -> datetime | None:
        while slot := on_any_weekday.next_after(moment):
            day = slot.astimezone(zone).date()
            if day.isoweekday() % 7 in parsed.day_of_week:
                return slot.astimezone(UTC)
            moment = datetime.combine(day, time.max.replace(fold=1), zone)
        return None

    return after


def crontab_words(crontab: schedules.crontab) -> dict[str, str]:
    """Return each field as `*` or as a list, however it was written."""
    values = {name: sorted(getattr(crontab, name)) for name in _CRONTAB_SIZES}
    return {
        name: "*" if len(values[name]) == size else ",".join(map(str, values[name]))
        for name, size in _CRONTAB_SIZES.items()
    }


def _solar_event(event: str, latitude: float, longitude: float, moment: datetime) -> datetime:
    sun = schedules.solar(event, latitude, longitude, nowfun=lambda: moment)  # type: ignore[arg-type]
    return moment + sun.remaining_estimate(moment)
