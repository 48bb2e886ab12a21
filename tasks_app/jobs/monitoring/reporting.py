"""Telling people about a job's trouble, and code about its runs."""

import logging
from functools import partial
from typing import Protocol
from zoneinfo import ZoneInfo

from django.db import transaction

from tasks_app import notifications, run_steps, signals
from tasks_app.core.notation import time_with_zone
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.jobs.monitoring import pings
from tasks_app.jobs.steps.base import description
from tasks_app.jobs.timetable.slots import zone_of
from tasks_app.models import JobRun
from tasks_app.models.jobs import JOB
from tasks_app.models.runs import FAILURES

logger = logging.getLogger("belfry")


class MonitoredJob(Protocol):
    """What `changed` reads of a job. A firing has only these columns of it, and no model instance."""

    @property
    def id(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def ping_urls(self) -> object: ...


def changed(job: MonitoredJob, run_id: int, status: str) -> None:
    """Tell its monitor and the project's own code, after the commit, that a run has started or ended."""
    pings.store(job.ping_urls, job.id, status)
    if signals.job_run_changed.receivers:
        send = signals.job_run_changed.send_robust
        transaction.on_commit(partial(send, job.name, job_id=job.id, run_id=run_id, status=str(status)))


def overrun(run: JobRun) -> None:
    """Called once, in the firing's transaction, for a run that is still going two slots later."""
    text = f"{run} is still going two slots later."
    logger.warning(text)
    notifications.report_warning(JOB, _subject(run), text)


def missed(stretches: list[JobRun]) -> None:
    def text(run: JobRun) -> str:
        slots = f"{run.unreported_slots:,} slot{'' if run.unreported_slots == 1 else 's'}"
        last = time_with_zone(run.last_slot or run.triggered_at, ZoneInfo(zone_of(run.job)))
        return f"{run.job} missed {slots}, up to {last}, since no beat fired in time."

    notifications.report_warnings(JOB, [(_subject(run), text(run)) for run in stretches])


def fault(run: JobRun) -> None:
    """Report a failure that no step's outcome stands for."""
    notifications.report_failure(JOB, _subject(run), run.error)


def damaged(run: JobRun) -> None:
    """Called in the firing's transaction with the failed run that stands for a job that cannot fire."""
    logger.error("%s cannot fire: %s", run.job, run.error)
    notifications.report_failure(JOB, _subject(run), f"It cannot fire until it is mended. {run.error}")


@notifications.describer(JOB)
def _describe(endings: list[Outcome]) -> dict[int, notifications.Subject]:
    pairs = run_steps.with_runs(endings, JobRun.objects.select_related("job__tenant"))
    return {ending.task.id: _subject_of_step(run, ending) for ending, run in pairs}


def _subject_of_step(run: JobRun, ending: Outcome) -> notifications.Subject:
    if ending.status in FAILURES:
        return _subject(run, command=description(ending.task))
    return _subject(run, succeeded=run.status == JobRun.Status.SUCCEEDED)


def _subject(run: JobRun, *, command: str = "", succeeded: bool = False) -> notifications.Subject:
    return notifications.Subject(
        key=run.job_id,
        name=str(run.job),
        command=command,
        recipients=run.job.notify,
        tenant_id=run.job.tenant_id,
        run=run,
        started_at=run.started_at,
        run_succeeded=succeeded,
    )
