"""The purges as built-in jobs."""

from contextlib import suppress
from uuid import NAMESPACE_URL, uuid5

from django.utils import timezone

from tasks_app import conf, jobs
from tasks_app.exceptions import AlreadyExists
from tasks_app.jobs import service
from tasks_app.jobs.steps import Command
from tasks_app.models import Job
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
        uuid = uuid5(NAMESPACE_URL, f"belfry:{command}")
        if Job.with_deleted.filter(uuid=uuid).exists():
            continue
        with suppress(AlreadyExists):  # Another beat was quicker, or the operator has a job of that name.
            jobs.define(
                command,
                uuid=uuid,
                expected_version=0,
                description=f"Built in. {description}",
                schedule=Cron(cron, tz=timezone.get_default_timezone_name()),
                steps=[Command(command).using(on_crash="rerun")],
            )
