"""Future tasks: those that become worker tasks at a set time."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from tasks_app import summaries
from tasks_app.core.notation import time_to_string
from tasks_app.engine import control
from tasks_app.engine.database import db
from tasks_app.engine.enqueueing import future
from tasks_app.engine.enqueueing.admission import Scope
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.models import FutureTask
from tasks_app.scheduler_db import arguments, worker_tasks
from tasks_app.scheduler_db.arguments import Moment
from tasks_app.scheduler_db.rows import Row


def future_task_add(
    execution_time: Moment,
    type: str,
    data: Mapping[str, Any],
    name: str | None = None,
    attempts: int | None = 1,
    maximum_parallel_instances: int | None = 0,
) -> int:
    """Like `task_add`, for a time that may be past. The limit counts future tasks only."""
    return _store(arguments.new_task(type, data, name, attempts, maximum_parallel_instances), execution_time)


def schedule_task(
    type: str,
    data: Mapping[str, Any],
    name: str | None = None,
    attempts: int | None = 1,
    maximum_parallel_instances: int | None = 0,
    execution_time: Moment | None = None,
    **options: Any,
) -> int:
    """Add a future task if there is an execution time, and a worker task otherwise, with any task options."""
    task = arguments.new_task(type, data, name, attempts, maximum_parallel_instances, options)
    if execution_time is None:
        return worker_tasks.store(task, Scope.DUE_OR_RETRYING)
    return _store(task, execution_time)


def _store(task: NewTask, execution_time: Moment) -> int:
    when = arguments.moment("execution_time", execution_time)
    return worker_tasks.store(replace(task, run_after=when), Scope.FUTURE_ONLY)


def future_task_get(task_id: int) -> Row:
    """Return the task, or {} if there is none. It moves in one transaction, so it is never seen locked."""
    task = FutureTask.objects.filter(id=arguments.identifier("task_id", task_id)).first()
    if task is None:
        return {}
    return {
        "task_id": task.pk,
        "execution_time": time_to_string(task.execution_time),
        "name": task.name,
        "type": task.type,
        "data": task.data,
        "attempts": task.attempts - task.attempt + 1,
        "lock_key": 0,
        "lock_time": "",
        "create_time": time_to_string(task.create_time),
    }


def future_task_delete(task_id: int) -> bool:
    """Cancel a task that is still a future task. The result is True even for an unknown id."""
    task = FutureTask.objects.filter(id=arguments.identifier("task_id", task_id))
    with db.transaction():
        control.cancel(list(task.select_for_update().values_list("id", flat=True)))
    return True


def future_task_list(type: str | None = None) -> list[Row]:
    """Return `task_id`, `execution_time`, `name` and `type` of every future task, by id."""
    tasks = FutureTask.objects.filter(**arguments.of_type(type)).order_by("id")
    return [
        {"task_id": task_id, "execution_time": time_to_string(when), "name": name, "type": kind}
        for task_id, when, name, kind in tasks.values_list("id", "execution_time", "name", "type")
    ]


def future_task_to_execute(node_id: int, pid: int) -> bool:
    """Make every due future task a worker task, under the same id. Workers do this too."""
    arguments.lock_key(node_id, pid)
    while future.move_due():
        pass
    return True


def future_task_summary() -> list[summaries.Table]:
    """Return a table of the future tasks."""
    return summaries.future()
