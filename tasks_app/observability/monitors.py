"""Checking in with Sentry's cron monitors as scheduled work starts and ends."""

import logging
import math
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import NAMESPACE_OID, uuid5

from celery import current_app, schedules
from django.apps import apps
from django.db import transaction
from django.utils.text import slugify

from tasks_app import conf
from tasks_app.engine.database import db
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import Job, JobRun, RecurrentTask, RunStatus
from tasks_app.models.jobs import JOB
from tasks_app.models.periodic import ENTRY, PERIODIC
from tasks_app.schedules import Cron, Every, Schedule
from tasks_app.schedules.cron import MACROS

if TYPE_CHECKING:
    from sentry_sdk.types import MonitorConfig

MONITORS: conf.Setting[bool | list[str]] = conf.Setting("SCHEDULER_SENTRY_MONITORS", bool | list[str], False)

LONGEST_SLUG = 50
MINUTE = timedelta(minutes=1)
# The most that every version of Sentry takes. With more, it refuses the monitor and its check-ins.
# Its default for a run is 30 minutes, but with retries and waits, no timeout bounds a healthy run.
# Belfry reports a timeout or a lost worker itself, and if all is down, the next check-in is missed.
MAX_RUNTIME_MINUTES = 7 * 24 * 60
MAX_MARGIN_MINUTES = 28 * 24 * 60
_PLAIN_CRON = re.compile(r"(?:[\d*,/-]+ ){3}(?:(?:[\d*,/-]|[a-z]{3})+(?: |$)){2}")

logger = logging.getLogger("belfry")


class _Monitored(NamedTuple):
    """A task, with what Sentry needs to know of the run that it belongs to."""

    task: ClaimedTask
    slug: str
    check_in_id: str
    config: "MonitorConfig | None"
    has_more_steps: bool = False

    def check_in(self, status: str) -> None:
        from sentry_sdk.crons import capture_checkin

        capture_checkin(
            self.slug, self.check_in_id, status, monitor_config=self.config and _patient(self.config)
        )


def _patient(config: "MonitorConfig") -> "MonitorConfig":
    """A run checks in when a worker starts it, so it may be as late as the health check allows."""
    margin = math.ceil((conf.MAX_SCHEDULE_DELAY.value + conf.MAX_QUEUE_WAIT.value) / MINUTE.total_seconds())
    return {**config, "checkin_margin": min(margin, MAX_MARGIN_MINUTES), "max_runtime": MAX_RUNTIME_MINUTES}


def check_in_at_start(task: ClaimedTask) -> None:
    if not task.owner_step and task.attempt == 1 and task.owner_kind in _monitored_kinds():
        # The task's own thread may be the event loop's, or be in a transaction.
        with ThreadPoolExecutor(1) as thread:
            if error := thread.submit(_start, task).exception():
                logger.warning("Cannot check in with Sentry: %s", error)


def _start(task: ClaimedTask) -> None:
    with engine_connection_as_default():
        for each in db.retry_once(lambda: _monitored([task])):
            each.check_in("in_progress")


@owners.observer("Sentry's monitors")
def _check_in_at_end(endings: list[Outcome]) -> None:
    if not (kinds := _monitored_kinds()):
        return
    by_id = {each.task.id: each for each in endings if each.task.owner_kind in kinds}
    for each in _monitored([ending.task for ending in by_id.values()]):
        if by_id[each.task.id].status not in (RunStatus.SUCCEEDED, RunStatus.FORWARDED):
            transaction.on_commit(partial(each.check_in, "error"))
        elif not each.has_more_steps:
            transaction.on_commit(partial(each.check_in, "ok"))


def _monitored_kinds() -> tuple[str, ...]:
    if "sentry_sdk" not in sys.modules:
        return ()
    return (JOB, PERIODIC, ENTRY) if MONITORS.value else (PERIODIC, ENTRY) if _celery_integration() else ()


def _celery_integration() -> Any:
    """Return Sentry's integration for Celery, if the project has asked that to monitor beat's tasks."""
    if not hasattr(sdk := sys.modules["sentry_sdk"], "get_client"):  # Before version 2.
        return None
    integration = sdk.get_client().get_integration("celery")
    return integration if integration and integration.monitor_beat_tasks else None


def _is_asked_for(name: str) -> bool:
    patterns = MONITORS.value
    return any(fnmatchcase(name, each) for each in patterns) if isinstance(patterns, list) else patterns


def _monitored(tasks: list[ClaimedTask]) -> list[_Monitored]:
    steps = [task for task in tasks if task.owner_kind == JOB]
    calls = [task for task in tasks if task.owner_kind in (PERIODIC, ENTRY)]
    return [*(_of_jobs(steps) if steps else ()), *(_of_celery_schedules(calls) if calls else ())]


def _of_jobs(steps: list[ClaimedTask]) -> Iterator[_Monitored]:
    by_run = {task.owner_id or 0: task for task in steps}
    # A run by hand must not hide that a slot was missed.
    runs = JobRun.objects.filter(pk__in=db.id_list([*by_run]), trigger=JobRun.Trigger.SCHEDULE)
    for run in runs.filter(was_resumed=False).select_related("job"):
        if _is_asked_for((job := run.job).name):
            check_in_id, has_more = uuid5(job.uuid, str(run.pk)).hex, run.status != JobRun.Status.SUCCEEDED
            yield _Monitored(by_run[run.pk], _slug(job), check_in_id, _config_of_job(job), has_more)


def _of_celery_schedules(calls: list[ClaimedTask]) -> Iterator[_Monitored]:
    """The name of a row or an entry is its slug, as with Sentry's own integration, so its monitor goes on."""
    from sentry_sdk.utils import match_regex_list

    known, integration = _celery_schedules(calls), _celery_integration()
    for task in calls:
        name, config = known.get((task.owner_kind, task.owner_id), ("", None))
        if name and (
            _is_asked_for(name)
            or (integration and not match_regex_list(name, integration.exclude_beat_tasks))
        ):
            yield _Monitored(task, name, uuid5(NAMESPACE_OID, f"{name}#{task.id}").hex, config)


def _celery_schedules(calls: list[ClaimedTask]) -> "dict[object, tuple[str, MonitorConfig | None]]":
    """The name and the monitor of each owner, by its kind and id."""
    known: dict[object, tuple[str, MonitorConfig | None]] = {}
    row_ids = [task.owner_id for task in calls if task.owner_kind == PERIODIC]
    if row_ids and apps.is_installed("django_celery_beat"):
        rows = apps.get_model("django_celery_beat.PeriodicTask").objects.select_related("interval", "crontab")
        known |= {(PERIODIC, row.pk): (row.name, _config_of_row(row)) for row in rows.filter(pk__in=row_ids)}
    if entry_ids := [task.owner_id for task in calls if task.owner_kind == ENTRY]:
        declared = current_app.conf.beat_schedule
        marks = RecurrentTask.objects.filter(owner_kind=ENTRY, owner_id__in=entry_ids)
        for entry_id, name in marks.values_list("owner_id", "name"):
            known[ENTRY, entry_id] = name, _config_of_entry(declared.get(name, {}).get("schedule"))
    return known


def _slug(job: Job) -> str:
    """A job whose name is no slug, or may not be unique, gets a part of its UUID too."""
    slug = slugify(job.name.replace(".", "-"))
    if slug == job.name and len(slug) <= LONGEST_SLUG and not slug.isdigit() and job.tenant_id is None:
        return slug
    return f"{slug[: LONGEST_SLUG - 9] or 'job'}-{job.uuid.hex[:8]}"


def _config_of_job(job: Job) -> "MonitorConfig | None":
    """Given a schedule, Sentry makes the monitor itself. It knows only plain cron and whole minutes."""
    match None if job.spread else Schedule.from_json(job.schedule):
        case Cron() as cron if not cron.holidays:
            return _crontab(cron.expression, cron.tz or "UTC")
        case Every(interval=interval):
            return _interval(interval)
    return None


def _config_of_row(row: Any) -> "MonitorConfig | None":
    if crontab := row.crontab:
        fields = (
            crontab.minute,
            crontab.hour,
            crontab.day_of_month,
            crontab.month_of_year,
            crontab.day_of_week,
        )
        return _crontab(" ".join(fields), str(crontab.timezone))
    return _interval(timedelta(**{row.interval.period: row.interval.every})) if row.interval else None


def _config_of_entry(given: Any) -> "MonitorConfig | None":
    """A subclass may skip slots, which Sentry would report as missed."""
    schedule: Any = schedules.maybe_schedule(given)
    if type(schedule) is schedules.crontab:
        minute, hour, weekday, day, month = map(str, schedule.__reduce__()[1][:5])
        return _crontab(f"{minute} {hour} {day} {month} {weekday}", str(schedule.tz))
    return _interval(timedelta(seconds=schedule.seconds)) if type(schedule) is schedules.schedule else None


def _crontab(expression: str, zone: str) -> "MonitorConfig | None":
    fields = " ".join(expression.lower().split())
    if not _PLAIN_CRON.fullmatch(fields := MACROS.get(fields, fields)):
        return None
    return {"schedule": {"type": "crontab", "value": fields}, "timezone": zone}


def _interval(interval: timedelta) -> "MonitorConfig | None":
    if interval % MINUTE:
        return None
    return {"schedule": {"type": "interval", "value": interval // MINUTE, "unit": "minute"}}
