"""Cron entries and generic agents. Both are jobs, which a beat fires without any of these calls."""

from tasks_app import summaries
from tasks_app.engine import recurrence
from tasks_app.jobs.importing import from_settings
from tasks_app.jobs.timetable.bookmarks import CRON, GENERIC_AGENT
from tasks_app.models import RecurrentTask
from tasks_app.models.jobs import JOB
from tasks_app.scheduler_db import arguments


def cron_task_to_execute(node_id: int, pid: int) -> bool:
    """Bring the jobs of SCHEDULER_CRON_TASKS up to date, and fire those that are due."""
    arguments.lock_key(node_id, pid)
    from_settings.keep_in_step()
    recurrence.fire_all_due(RecurrentTask.objects.filter(owner_kind=JOB, type=CRON))
    return True


def cron_task_cleanup() -> bool:
    """Drop the `Cron` bookmarks that have no usable entry, unless there are no entries at all."""
    if from_settings.CRON_TASKS.value:
        from_settings.keep_in_step(spare_faulty=False)
        _drop_hand_made(CRON)
    return True


def cron_task_summary() -> list[summaries.Table]:
    """Return a table of the cron entries."""
    return summaries.cron()


def generic_agent_task_to_execute(node_id: int, pid: int) -> bool:
    """Fire the generic agents that are due."""
    arguments.lock_key(node_id, pid)
    recurrence.fire_all_due(RecurrentTask.objects.filter(owner_kind=JOB, type=GENERIC_AGENT))
    return True


def generic_agent_task_cleanup() -> bool:
    """Drop the `GenericAgent` bookmarks that have no job, unless there are no generic agents at all."""
    if RecurrentTask.objects.filter(owner_kind=JOB, type=GENERIC_AGENT).exists():
        _drop_hand_made(GENERIC_AGENT)
    return True


def generic_agent_task_summary() -> list[summaries.Table]:
    """Return a table of the generic agents that are active and scheduled."""
    return summaries.generic_agent()


def _drop_hand_made(type: str) -> None:
    # A job's own bookmark goes out of use with the job, so only these can be left over.
    RecurrentTask.objects.filter(owner_kind=None, type=type).delete()
