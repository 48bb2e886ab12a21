"""The purges as built-in jobs."""

from contextlib import suppress
from uuid import NAMESPACE_URL, UUID, uuid5

from django.db.models import QuerySet
from django.utils import timezone

from tasks_app import conf, jobs
from tasks_app.engine import db, hooks
from tasks_app.exceptions import AlreadyExists
from tasks_app.jobs import service
from tasks_app.jobs.steps import Command
from tasks_app.models import Job
from tasks_app.retention.rules import expired_logs, expired_messages, expired_versions
from tasks_app.schedules import Cron

ENABLED = conf.Setting("SCHEDULER_PURGE_JOBS", bool, True)

PURGES = (
    ("purgelogs", "10 4 * * *", "Removes old runs and logged actions."),
    ("purgeversions", "20 4 * * *", "Removes old versions of jobs."),
    ("purgemessages", "30 4 * * *", "Removes old notifications."),
)


@service.declarer
def declare_purges() -> None:
    """Create each job once. From then on it is the operator's to reschedule, rename, switch off or delete."""
    if not ENABLED.value:
        return
    for command, cron, description in PURGES:
        if Job.with_deleted.filter(uuid=_uuid(command)).exists():
            continue
        with suppress(AlreadyExists):  # Another beat was quicker, or the operator has a job of that name.
            jobs.define(
                command,
                uuid=_uuid(command),
                expected_version=0,
                description=f"Built in. {description}",
                schedule=Cron(cron, tz=timezone.get_default_timezone_name()),
                steps=[Command(command).using(on_crash="rerun")],
            )


@hooks.every(3600)
def purge_without_beat() -> None:
    """A project that has never run a beat has none of the jobs, and its history would grow for ever."""
    if not ENABLED.value or purge_jobs().exists():
        return
    for rule in expired_logs, expired_versions, expired_messages:
        for expired in rule(db.now()):
            sum(expired.delete())


def purge_jobs() -> QuerySet[Job]:
    return Job.with_deleted.filter(uuid__in=[_uuid(name) for name, *_ in PURGES])


def _uuid(command: str) -> UUID:
    return uuid5(NAMESPACE_URL, f"belfry:{command}")
