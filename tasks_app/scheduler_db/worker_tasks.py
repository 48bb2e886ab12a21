"""Worker tasks: those that are due or running."""

from collections.abc import Mapping
from typing import Any

from django.db.models import QuerySet

from tasks_app import summaries
from tasks_app.core.notation import time_to_string
from tasks_app.engine.enqueueing.admission import Scope
from tasks_app.engine.enqueueing.enqueue import enqueue
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import LimitReached
from tasks_app.models import CancelRequest, WorkerTask
from tasks_app.scheduler_db import arguments
from tasks_app.scheduler_db.rows import Row

LIMIT_REACHED = -1


def task_add(
    type: str,
    data: Mapping[str, Any],
    name: str | None = None,
    attempts: int | None = 1,
    maximum_parallel_instances: int | None = 0,
) -> int:
    """Store a task and return its id, or -1 if the limit is reached. `data` holds its keyword arguments.

    The limit counts the due, running and retrying tasks of this type, and of this name if one is given.
    """
    return store(
        arguments.new_task(type, data, name, attempts, maximum_parallel_instances), Scope.DUE_OR_RETRYING
    )


def task_get(task_id: int) -> Row:
    """Return the task, or {} if there is none. Its `attempts` are those that have not begun."""
    task = _present().filter(id=arguments.identifier("task_id", task_id)).first()
    if task is None:
        return {}
    return {
        "task_id": task.pk,
        "name": task.name,
        "type": task.type,
        "data": task.data,
        "attempts": task.attempts - task.attempt + (task.lock_token is None),
        "lock_key": task.lock_key,
        "lock_time": time_to_string(task.lock_time),
        "lock_update_time": time_to_string(task.lock_update_time),
        "create_time": time_to_string(task.create_time),
    }


def task_list(type: str | None = None) -> list[Row]:
    """Return `task_id`, `name` and `type` of every task, locked or not, by id."""
    rows = _present().filter(**arguments.of_type(type)).values_list("id", "name", "type")
    return [{"task_id": task_id, "name": name, "type": kind} for task_id, name, kind in rows]


def task_list_unlocked() -> list[int]:
    """Return the ids of the free tasks, in ascending order."""
    return list(_present().filter(lock_token=None).values_list("id", flat=True))


def task_summary() -> list[summaries.Table]:
    """Return a table of the free tasks, and one of the locked."""
    return summaries.worker()


def seconds_to_string(seconds: float | str) -> str:
    """Write a duration in the largest unit that fits, such as `1.5 Minute(s)`."""
    return summaries.seconds_to_string(arguments.seconds("seconds", seconds))


def store(task: NewTask, counting: Scope) -> int:
    try:
        return enqueue(task, counting)
    except LimitReached:
        return LIMIT_REACHED


def _present() -> QuerySet[WorkerTask]:
    # A task that is deleted while it runs keeps its row, and its place under a limit, until it has stopped.
    requested = CancelRequest.objects.values("task_id")
    return WorkerTask.objects.filter(cancelled=False).exclude(id__in=requested).order_by("id")
