"""Tasks as plain values with their secrets masked, which the JSON API and the `tasks` command both give."""

from collections.abc import Iterator
from typing import Any

from django.db.models import Q

from tasks_app.celery.messages import canvas_id_in
from tasks_app.core import encryption, masking
from tasks_app.engine.control import TaskStatus
from tasks_app.exceptions import NotFound
from tasks_app.models import FutureTask, TaskRun, WorkerTask
from tasks_app.models.runs import FAILURES, UNSUCCESSFUL_BY_TASK
from tasks_app.operations import states
from tasks_app.operations.monitoring import diagnosis
from tasks_app.operations.reading import task_rows
from tasks_app.operations.reading.paging import Source
from tasks_app.operations.reading.task_rows import TaskRow

ATTEMPTS_SHOWN = 50
LIVE_STATUSES = ("scheduled", "retrying", "waiting", "held", "running")
FINAL_STATUSES = ("succeeded", "failed", "cancelled", "forwarded")

Facts = dict[str, Any]


def find(task_id: int) -> TaskRow:
    if (row := task_rows.latest(task_id)) is None:
        raise NotFound(f"There is no task {task_id}. It may have been purged.")
    return row


def sources(status: str | None, wanted: Q) -> Iterator[Source]:
    """Where to look for the tasks that have this status, or any."""
    if status in (None, "scheduled", "retrying"):
        later: dict[str | None, Q] = {"retrying": states.RETRYING, "scheduled": ~states.RETRYING}
        yield Source(FutureTask.objects.all(), wanted & later.get(status, Q()))
    if status == "running":
        yield Source(WorkerTask.objects.filter(states.DUE_TASKS[status].rows), wanted)
    elif status in (None, "waiting", "held"):
        yield Source(WorkerTask.objects.all(), wanted & (states.DUE_TASKS[status].rows if status else Q()))
    if status in (None, "succeeded"):
        ended = Q(final=True) & (Q(status=status) if status else Q())
        yield Source(TaskRun.objects.all(), wanted & ended, "task_id")
    elif status in ("failed", "cancelled", "forwarded"):
        ended = Q(final=True, status__in=sorted(FAILURES) if status == "failed" else [status])
        yield Source(TaskRun.objects.filter(UNSUCCESSFUL_BY_TASK), wanted & ended, "task_id")


def summaries(ids: list[int], error_edge: int) -> list[Facts]:
    rows = task_rows.summaries(ids, error_edge)
    states.note_silent_workers(rows)
    return [*map(summary, rows)]


def summary(row: TaskRow) -> Facts:
    """For a row from `task_rows.summaries`, which has masked its error."""
    facts = {"id": task_rows.id_of(row), **_fields(row, "type", "name", "queue", "attempt", "external_id")}
    facts |= {"enqueued_at": row.create_time, "worker_is_silent": states.has_silent_worker(row)}
    if isinstance(row, TaskRun):
        status = TaskStatus.FAILED if row.status in FAILURES else row.status
        ending = _fields(row, "finished_at", "error", "retried_as")
        return facts | {"status": str(status), "due_at": None} | ending
    due_at = row.execution_time if isinstance(row, FutureTask) else row.due_time
    no_ending = {"finished_at": None, "error": "", "retried_as": None}
    return facts | {"status": states.of_task(row).value, "due_at": due_at} | no_ending


def details(row: TaskRow) -> Facts:
    facts = summary(row)
    facts["arguments"] = masking.masked_value(masking.shown(row.type, row.data, row.headers))
    facts["options"], facts["canvas"] = row.options, canvas_id_in(row.headers)
    if isinstance(row, TaskRun):
        last = attempt(row)
        facts |= {name: last[name] for name in ("result", "error", "output")} | {"obstacles": []}
    else:
        output = row.output if isinstance(row, WorkerTask) else None
        output = output and masking.masked_text(output, masking.arguments_json(row.type, row.data))
        facts |= {"result": None, "output": output, "obstacles": diagnosis.of_task(row)}
    facts |= {
        "log": None if isinstance(row, FutureTask) else encryption.shown(row.log),
        "progress": _progress(row),
    }
    return facts | {"attempts": [*map(attempt, task_rows.attempts(facts["id"], ATTEMPTS_SHOWN))]}


def attempt(run: TaskRun) -> Facts:
    arguments = masking.arguments_json(run.type, run.data)
    texts = _fields(run, "error", "traceback", "output")
    return {
        **_fields(run, "task_id", "attempt", "status", "worker"),
        **_fields(run, "started_at", "finished_at", "duration", "exit_code"),
        "result": masking.masked_value(run.shown_result, arguments),
        **{name: text and masking.masked_text(text, arguments) for name, text in texts.items()},
        "log": encryption.shown(run.log),
        "progress": _progress(run),
    }


def _progress(row: TaskRow) -> Facts | None:
    return _fields(progress, "done", "total") if (progress := task_rows.progress_of(row)) else None


def _fields(row: object, *names: str) -> Facts:
    return {name: getattr(row, name) for name in names}
