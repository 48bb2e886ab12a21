"""Recurrent tasks: bookmarks of the last event that was handed out for a type and a name."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from django.db.models import Q
from django.db.models.functions import Now
from msgspec.structs import replace

from tasks_app import summaries
from tasks_app.core.notation import time_to_string
from tasks_app.core.options import checked_label
from tasks_app.engine import recurrence
from tasks_app.engine.database import db
from tasks_app.engine.enqueueing import admission
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks.new_tasks import NewTask, Owner
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.jobs.importing.from_settings import five_field_cron
from tasks_app.models import RecurrentTask, RunStatus
from tasks_app.scheduler_db import arguments
from tasks_app.scheduler_db.arguments import Moment
from tasks_app.scheduler_db.rows import Row
from tasks_app.schedules.errors import shown

# The tasks of a hand-made bookmark have it as their owner, so no other task pays for recording a result.
BOOKMARK = "recurrent task"


def recurrent_task_execute(
    node_id: int,
    pid: int,
    task_name: str,
    task_type: str,
    previous_event_timestamp: Moment,
    data: Mapping[str, Any],
    maximum_parallel_instances: int | None = 0,
) -> bool:
    """Add one task if the event is later than the bookmark's, however many callers report it.

    The first call only makes the bookmark. At the limit it stays where it is, so a later call tries again.
    """
    arguments.lock_key(node_id, pid)
    name = checked_label("task name", task_name)
    task = arguments.new_task(task_type, data, name, 1, maximum_parallel_instances)
    event = arguments.event("previous_event_timestamp", previous_event_timestamp)
    found, _ = RecurrentTask.objects.get_or_create(
        type=task.type, name=name, defaults={"last_execution_time": event}
    )
    if found.owner_kind:
        raise WrongState(f"The bookmark {found} belongs to a {found.owner_kind}, which has its own schedule.")
    if found.last_execution_time and found.last_execution_time >= event:
        return True
    behind = RecurrentTask.objects.filter(pk=found.pk).exclude(last_execution_time__gte=event)
    owned = replace(task, owner=Owner(BOOKMARK, found.pk, step=None))
    with db.transaction():
        for bookmark in recurrence.locked(behind, skip_locked=True):
            tasks = [] if recurrence.suspension() else [owned]
            if all(map(_has_room, tasks)):
                recurrence.advance([recurrence.Move(bookmark, event, None, tasks)], db.now())
    return True


def recurrent_task_get(task_id: int) -> Row:
    """Return the bookmark, or {} if there is none."""
    return next(iter(_described(pk=arguments.identifier("task_id", task_id))), Row())


def recurrent_task_list(type: str | None = None) -> list[Row]:
    """Return the bookmarks by id: those made by hand, and those of jobs that have a coming slot."""
    return _described(**arguments.of_type(type))


def recurrent_task_delete(task_id: int) -> bool:
    """Forget a bookmark, so that its next event counts as a first. Its queued tasks stay."""
    RecurrentTask.objects.filter(pk=arguments.identifier("task_id", task_id)).delete()
    return True


def recurrent_task_summary(
    type: str, display_type: str, task_lookup: Mapping[str, str]
) -> list[summaries.Table]:
    """Return a table of the bookmarks of a type that `task_lookup` maps to their cron schedules."""
    if not isinstance(task_lookup, Mapping):
        raise InvalidInput(f"task_lookup must map names to cron schedules, not be {shown(task_lookup)}.")
    parsed = cache(five_field_cron)
    schedules = {
        checked_label("name", name): parsed(text) if isinstance(text, str) else five_field_cron(text)
        for name, text in task_lookup.items()
    }
    return summaries.recurrent(
        checked_label("type", type), checked_label("display type", display_type), schedules
    )


def recurrent_task_worker_info_set(
    last_worker_task_id: int, last_worker_status: object = 0, last_worker_running_time: float | None = 0
) -> bool:
    """Record a result on the bookmark whose latest task this is, if there is one. Workers do this too."""
    seconds = arguments.seconds("last_worker_running_time", last_worker_running_time or 0)
    # As text, "0" is a failure too.
    succeeded = bool(last_worker_status) and arguments.whole(last_worker_status) != 0
    task_id = arguments.identifier("last_worker_task_id", last_worker_task_id)
    RecurrentTask.objects.filter(last_worker_task_id=task_id).update(
        last_worker_status=int(succeeded), last_worker_running_time=seconds, change_time=Now()
    )
    return True


def recurrent_task_unlock_expired(type: str) -> bool:
    """Has nothing to free: a bookmark's lock is the database's, and ends with its transaction."""
    checked_label("type", type)
    return True


@owners.handler(BOOKMARK)
def _record_results(endings: list[Outcome]) -> list[Outcome]:
    # Whoever runs a task by hand records its result, and then deletes it.
    ran = {ending.task.id: ending for ending in endings if ending.status is not RunStatus.CANCELLED}
    latest = RecurrentTask.objects.filter(last_worker_task_id__in=db.id_list([*ran]))
    task_ids = latest.values_list("last_worker_task_id", flat=True)
    for task_id in filter(None, task_ids.select_for_update(skip_locked=True)):
        ending = ran.pop(task_id)
        recurrent_task_worker_info_set(task_id, ending.status is RunStatus.SUCCEEDED, ending.duration)
    return [ran[task_id] for task_id in task_ids if task_id in ran]


def _has_room(task: NewTask) -> bool:
    limit = task.options.maximum_parallel_instances
    return limit is None or admission.try_admit(task.type, task.name, limit, admission.Scope.DUE_OR_RETRYING)


def _described(**conditions: object) -> list[Row]:
    in_use = RecurrentTask.objects.filter(
        Q(owner_kind=None) | Q(next_execution_time__isnull=False), **conditions
    )
    rows = in_use.values_list("id", "name", "type", "last_execution_time", "create_time", "change_time")
    return [
        {
            "task_id": bookmark_id,
            "name": name,
            "type": kind,
            "last_execution_time": time_to_string(executed),
            "lock_key": 0,
            "lock_time": "",
            "create_time": time_to_string(created),
            "change_time": time_to_string(changed),
        }
        for bookmark_id, name, kind, executed, created, changed in rows.order_by("id")
    ]
