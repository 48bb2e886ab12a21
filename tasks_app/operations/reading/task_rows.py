"""A task's rows in its three tables, for people to read, at a cost that no table's size changes."""

from collections.abc import Sequence
from typing import Any

from django.db.models import Q
from django.db.models.functions import Length

from tasks_app.core.masking import arguments_json, masked_text
from tasks_app.core.progress import Progress
from tasks_app.engine import control
from tasks_app.engine.database import db
from tasks_app.models import FutureTask, JobRun, TaskRun, WorkerTask, WorkflowRun
from tasks_app.operations import wording

LONGEST_DESCRIBED = 20_000

TaskRow = WorkerTask | FutureTask | TaskRun


def id_of(row: TaskRow) -> int:
    return row.task_id if isinstance(row, TaskRun) else row.pk


def progress_of(row: TaskRow) -> Progress | None:
    return Progress(*row.progress) if row.progress else None


def latest(task_id: int) -> TaskRow | None:
    """The task's live row, or else its last attempt."""
    return control.live_task(task_id) or TaskRun.objects.filter(task_id=task_id).order_by("id").last()


def summaries(ids: list[int], error_edge: int) -> list[TaskRow]:
    """The latest row of each task, without its large fields, and with its error cut and masked."""
    large = ("data", "headers", "options")
    runs = TaskRun.objects.filter(task_id__in=ids, final=True)
    found: dict[int, TaskRow | None] = {
        **FutureTask.objects.defer(*large).in_bulk(ids),
        **WorkerTask.objects.defer(*large, "output", "log").in_bulk(ids),
        **{
            run.task_id: run
            for run in runs.defer(*large, "result", "traceback", "output", "log", "external_result")
        },
    }
    # The first release stored an error with the secrets that its task got by position.
    positional = runs.exclude(error="").filter(data__contains='"args"').values_list("task_id", "type", "data")
    arguments = {task_id: arguments_json(*call) for task_id, *call in positional}
    rows = [row for task_id in ids if (row := found.get(task_id) or latest(task_id))]
    for run in rows:
        if isinstance(run, TaskRun):
            run.error = masked_text(run.error, arguments.get(run.task_id, ""), error_edge)
    return rows


def live_tasks(ids: list[int]) -> list[WorkerTask | FutureTask]:
    """Those that are not over, with just what an action needs to know of them."""
    found: dict[int, WorkerTask | FutureTask] = {}
    while ids:
        wanted, known = Q(id__in=db.id_list(ids)), ("type", "owner_kind", "is_retry")
        found |= {task.pk: task for task in FutureTask.objects.filter(wanted).only(*known)}
        found |= {task.pk: task for task in WorkerTask.objects.filter(wanted).only(*known, "cancelled")}
        ids = [*control.still_live({*ids} - found.keys())]  # One that was put off between the two looks.
    return [*found.values()]


def describe_calls(rows: Sequence[Any]) -> None:
    """Give rows of one table a line of their `arguments`, and mask what their errors repeat of those."""
    by_id = {row.pk: row for row in rows}
    for row in rows:
        row.arguments = "…"
    stored = type(rows[0]).objects.filter(pk__in=by_id) if rows else TaskRun.objects.none()
    # The first release stored an error with the secrets that its task got by position.
    wanted = stored.alias(size=Length("data")).filter(
        Q(size__lte=LONGEST_DESCRIBED) | Q(data__contains='"args"')
    )
    for pk, data, headers in wanted.values_list("pk", "data", "headers"):
        row = by_id[pk]
        row.arguments = wording.arguments(row.type, data, headers)
        if isinstance(row, TaskRun) and row.error:
            row.error = masked_text(row.error, arguments_json(row.type, data))


def attempts(task_id: int, count: int) -> list[TaskRun]:
    """The last attempts, the oldest first."""
    return list(TaskRun.objects.filter(task_id=task_id).order_by("-id")[:count])[::-1]


def attempts_of_run(run: JobRun | WorkflowRun, count: int) -> list[TaskRun]:
    """The last attempts at its steps, the oldest first."""
    return list(run.step_runs.reverse()[:count])[::-1]


def live_step(owner_kind: str, owner_id: int) -> WorkerTask | FutureTask | None:
    """The task that works for a job's or a workflow's run."""
    ids = control.owned_ids(owner_kind, owner_id)
    return control.live_task(min(ids)) if ids else None
