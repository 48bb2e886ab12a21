"""The purges as built-in jobs."""

from contextlib import suppress
from datetime import timedelta
from uuid import NAMESPACE_URL, UUID, uuid5

from django.db.models import QuerySet
from django.utils import timezone

from tasks_app import conf, jobs
from tasks_app.engine import duties
from tasks_app.engine.database import db
from tasks_app.exceptions import AlreadyExists
from tasks_app.jobs.scheduling import service
from tasks_app.jobs.steps import Command
from tasks_app.models import Job, RecurrentTask
from tasks_app.models.jobs import JOB
from tasks_app.retention.rules import expired_logs, expired_messages, expired_versions
from tasks_app.schedules import Cron

ENABLED = conf.Setting("SCHEDULER_PURGE_JOBS", bool, True)

PURGES = (
    ("purgelogs", "10 4 * * *", "Removes old runs and logged actions."),
    ("purgeversions", "20 4 * * *", "Removes old versions of jobs."),
    ("purgemessages", "30 4 * * *", "Removes old notifications."),
)
RULES = {"purgelogs": expired_logs, "purgeversions": expired_versions, "purgemessages": expired_messages}
BEAT_IS_GONE_AFTER = timedelta(hours=1)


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


@duties.every(3600)
def purge_without_beat() -> None:
    """Do the purges that no beat starts: none has ever made their jobs, or the last one has been removed."""
    if not ENABLED.value:
        return
    now, were_made = db.now(), purge_jobs().exists()
    overdue = RecurrentTask.objects.filter(owner_kind=JOB, next_execution_time__lt=now - BEAT_IS_GONE_AFTER)
    unfired = {*purge_jobs().filter(pk__in=overdue.values("owner_id")).values_list("uuid", flat=True)}
    for command, rule in RULES.items():
        if not were_made or _uuid(command) in unfired:
            for expired in rule(now):
                sum(expired.delete())


def purge_jobs() -> QuerySet[Job]:
    return Job.with_deleted.filter(uuid__in=[*map(_uuid, RULES)])


def _uuid(command: str) -> UUID:
    return uuid5(NAMESPACE_URL, f"belfry:{command}")
