"""Task groups: jobs, reached through properties and committed by hand."""

from tasks_app import jobs
from tasks_app.exceptions import NotFound
from tasks_app.models import Job
from tasks_app.task_groups.constants import (
    BBJ_PROGRAM,
    DAILY,
    FRIDAY,
    HOURLY,
    MONDAY,
    MONTHLY,
    NONE,
    OTHER,
    PAUSE,
    RESUME,
    SATURDAY,
    SCALL,
    SUNDAY,
    THURSDAY,
    TUESDAY,
    WEDNESDAY,
    WEEKLY,
    YEARLY,
)
from tasks_app.task_groups.group import KEY, TaskGroup
from tasks_app.task_groups.group_tasks import GroupTask

__all__ = [
    "BBJ_PROGRAM",
    "DAILY",
    "FRIDAY",
    "HOURLY",
    "MONDAY",
    "MONTHLY",
    "NONE",
    "OTHER",
    "PAUSE",
    "RESUME",
    "SATURDAY",
    "SCALL",
    "SUNDAY",
    "THURSDAY",
    "TUESDAY",
    "WEDNESDAY",
    "WEEKLY",
    "YEARLY",
    "GroupTask",
    "TaskGroup",
    "TaskQueue",
    "get_task_queue",
    "new_task_group",
]


class TaskQueue:
    def get_task_groups(self) -> list[TaskGroup]:
        """The jobs that were committed as groups, by name."""
        candidates = Job.objects.filter(tenant=None, metadata__contains=KEY).order_by("name")
        return [TaskGroup(job) for job in candidates if KEY in job.metadata]

    def get_task_group(self, name: str) -> TaskGroup | None:
        """Any system job can be read as a group."""
        try:
            job = jobs.get(name)
        except NotFound:
            return None
        return TaskGroup(job) if job.tenant_id is None else None


def new_task_group() -> TaskGroup:
    """A blank group, which is not stored until its `commit`."""
    return TaskGroup()


def get_task_queue() -> TaskQueue:
    return TaskQueue()
