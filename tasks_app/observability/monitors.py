"""Checking in with Sentry's cron monitors as the scheduled run of a job starts and ends."""

import logging
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING
from uuid import uuid5

from django.db import transaction
from django.utils.text import slugify

from tasks_app import conf
from tasks_app.engine import db, owners
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.connection import own_connection
from tasks_app.engine.outcomes import Outcome
from tasks_app.models import Job, JobRun, RunStatus
from tasks_app.models.jobs import JOB
from tasks_app.schedules import Cron, Every, Schedule
from tasks_app.schedules.cron import MACROS

if TYPE_CHECKING:
    from sentry_sdk.types import MonitorConfig

MONITORS: conf.Setting[bool | list[str]] = conf.Setting("SCHEDULER_SENTRY_MONITORS", bool | list[str], False)

LONGEST_SLUG = 50
MINUTE = timedelta(minutes=1)
_PLAIN_CRON = re.compile(r"(?:[\d*,/-]+ ){3}(?:(?:[\d*,/-]|[a-z]{3})+(?: |$)){2}")

logger = logging.getLogger("belfry")


def check_in_at_start(task: ClaimedTask) -> None:
    if MONITORS.value and task.owner_kind == JOB and not task.owner_step and task.attempt == 1:
        # The task's own thread may be the event loop's, or be in a transaction.
        with ThreadPoolExecutor(1) as thread:
            if error := thread.submit(_start, task.owner_id or 0).exception():
                logger.warning("Cannot check in with Sentry: %s", error)


def _start(run_id: int) -> None:
    with own_connection():
        for run in _monitored([run_id]):
            _check_in(run, "in_progress")


@owners.observer("Sentry's monitors")
def _check_in_at_end(endings: list[Outcome]) -> None:
    if not (MONITORS.value and "sentry_sdk" in sys.modules):
        return
    steps = {each.task.owner_id or 0: each.status for each in endings if each.task.owner_kind == JOB}
    for run in _monitored([*steps]) if steps else ():
        if run.finished_at or steps[run.pk] is not RunStatus.SUCCEEDED:
            status = "ok" if run.status == JobRun.Status.SUCCEEDED else "error"
            transaction.on_commit(partial(_check_in, run, status))


def _monitored(run_ids: list[int]) -> list[JobRun]:
    """A run by hand must not hide that a slot was missed."""
    patterns = MONITORS.value if isinstance(MONITORS.value, list) else ["*"]
    runs = JobRun.objects.filter(
        pk__in=db.listed(run_ids), trigger=JobRun.Trigger.SCHEDULE, was_resumed=False
    )
    return [run for run in runs.select_related("job") if any(fnmatchcase(run.job.name, p) for p in patterns)]


def _check_in(run: JobRun, status: str) -> None:
    from sentry_sdk.crons import capture_checkin

    check_in_id = uuid5(run.job.uuid, str(run.pk)).hex
    capture_checkin(_slug(run.job), check_in_id, status, run.duration, _config(run.job))


def _slug(job: Job) -> str:
    """Jobs whose names are not fit to be slugs, or not unique, get a part of their UUID too."""
    slug = slugify(job.name.replace(".", "-"))
    if slug == job.name and len(slug) <= LONGEST_SLUG and not slug.isdigit() and job.tenant_id is None:
        return slug
    return f"{slug[: LONGEST_SLUG - 9] or 'job'}-{job.uuid.hex[:8]}"


def _config(job: Job) -> "MonitorConfig | None":
    """With its schedule, Sentry makes the monitor itself. It knows only plain cron and whole minutes."""
    match Schedule.from_json(job.schedule):
        case Cron(expression=expression, tz=zone):
            fields = " ".join(expression.lower().split())
            if _PLAIN_CRON.fullmatch(fields := MACROS.get(fields, fields)):
                return {"schedule": {"type": "crontab", "value": fields}, "timezone": zone or "UTC"}
        case Every(interval=interval) if not interval % MINUTE:
            return {"schedule": {"type": "interval", "value": interval // MINUTE, "unit": "minute"}}
    return None
