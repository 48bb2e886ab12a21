"""The task tables for people. Each shows its first rows by id, and counts the rest, up to a `cap`."""

from collections.abc import Callable, Mapping
from datetime import datetime
from operator import attrgetter
from typing import TypedDict, TypeVar

from django.db.models import Case, Model, OuterRef, QuerySet, Subquery, When

from tasks_app.core.notation import time_to_string
from tasks_app.engine.database import db
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.timetable.bookmarks import CRON, GENERIC_AGENT
from tasks_app.models import FutureTask, Job, RecurrentTask, WorkerTask
from tasks_app.models.jobs import JOB
from tasks_app.operations.states import DUE_TASKS, TaskState
from tasks_app.schedules import Schedule

M = TypeVar("M", bound=Model)

ROWS = 100
NOT_AVAILABLE = "N/A"


class Column(TypedDict):
    key: str
    label: str
    width: int


class Table(TypedDict):
    header: str
    columns: list[Column]
    rows: list[dict[str, str | int]]  # Text under the key of each column, and the row's id as `task_id`.
    no_data_message: str
    left_out: int


_COLUMNS = {
    "name": ("Name", 40),
    "type": ("Type", 20),
    "create_time": ("Create Time", 20),
    "node_id": ("NID", 4),
    "pid": ("PID", 9),
    "duration": ("Duration", 20),
    "execution_time": ("To Execute At", 20),
    "last_execution_time": ("Last Execution", 20),
    "last_worker_status": ("Last Status", 12),
    "last_worker_running_time": ("Last Duration", 18),
    "next_execution_time": ("Next Execution", 20),
}
_STATUSES = {None: NOT_AVAILABLE, 0: "Fail", 1: "Success"}
_UNITS = (("Day", 86400), ("Hour", 3600), ("Minute", 60), ("Second", 1))


def seconds_to_string(seconds: float) -> str:
    """Write a duration in the largest unit that fits, such as `1.5 Minute(s)`."""
    for unit, length in _UNITS:
        if seconds >= length:
            return f"{seconds / length:.1f}".removesuffix(".0") + f" {unit}(s)"
    return "< 1 Second"


def worker(limit: int = ROWS, cap: int | None = None) -> list[Table]:
    now = db.now()
    tasks = WorkerTask.objects.only("name", "type", "create_time", "lock_key", "lock_time")
    unhandled = _table(
        "Unhandled Worker Tasks:",
        "No task is waiting for a worker.",
        tasks.filter(lock_token=None),
        limit,
        cap,
        name=lambda task: task.name or "",
        type=lambda task: task.type,
        create_time=lambda task: time_to_string(task.create_time),
    )
    handled = _table(
        "Handled Worker Tasks:",
        "No task is running.",
        tasks.filter(DUE_TASKS[TaskState.RUNNING].rows),
        limit,
        cap,
        name=lambda task: task.name or "",
        type=lambda task: task.type,
        node_id=lambda task: str(task.lock_key)[1:4],
        pid=lambda task: str(task.lock_key)[4:],
        duration=lambda task: seconds_to_string((now - (task.lock_time or now)).total_seconds()),
    )
    return [unhandled, handled]


def future(limit: int = ROWS, cap: int | None = None) -> list[Table]:
    table = _table(
        "Tasks to be executed in future:",
        "No task is scheduled for later.",
        FutureTask.objects.only("name", "type", "execution_time"),
        limit,
        cap,
        name=lambda task: task.name or "",
        type=lambda task: task.type,
        execution_time=lambda task: time_to_string(task.execution_time),
    )
    return [table]


def cron(limit: int = ROWS, cap: int | None = None) -> list[Table]:
    """The entries of SCHEDULER_CRON_TASKS."""
    return _recurrent("cron", _scheduled().filter(type=CRON), limit, cap)


def generic_agent(limit: int = ROWS, cap: int | None = None) -> list[Table]:
    return _recurrent("generic agent", _scheduled().filter(type=GENERIC_AGENT), limit, cap)


def job(limit: int = ROWS, cap: int | None = None) -> list[Table]:
    """Everything else that has a coming slot."""
    return _recurrent("job", _scheduled().exclude(type__in=(CRON, GENERIC_AGENT)), limit, cap)


def recurrent(
    type: str, display_type: str, schedules: Mapping[str, Schedule], limit: int = ROWS
) -> list[Table]:
    """The bookmarks of a type that `schedules` names, with their next slots by those schedules."""
    now = db.now()
    bookmarks = RecurrentTask.objects.filter(type=type, name__in=schedules)
    return _recurrent(display_type, bookmarks, limit, None, lambda each: schedules[each.name].next_after(now))


GROUPS: dict[str, Callable[[int, int | None], list[Table]]] = {
    "future": future,
    "cron": cron,
    "generic-agent": generic_agent,
    "job": job,
    "worker": worker,
}


def everything(limit: int = ROWS, cap: int | None = None) -> list[Table]:
    return [table for group in GROUPS.values() for table in group(limit, cap)]


def _scheduled() -> QuerySet[RecurrentTask]:
    return RecurrentTask.objects.filter(next_execution_time__isnull=False)


def _recurrent(
    display_type: str,
    bookmarks: QuerySet[RecurrentTask],
    limit: int,
    cap: int | None,
    next_slot: Callable[[RecurrentTask], datetime | None] = lambda bookmark: bookmark.next_execution_time,
) -> list[Table]:
    def duration(seconds: float | None) -> str:
        return NOT_AVAILABLE if seconds is None else seconds_to_string(seconds)

    # The bookmark of a tenant's job goes by the job's UUID.
    job_name = Subquery(Job.with_deleted.filter(pk=OuterRef("owner_id")).values("name"))
    table = _table(
        f"Recurrent {display_type} tasks:",
        f"There are no recurrent {display_type} tasks.",
        bookmarks.annotate(label=Case(When(owner_kind=JOB, then=job_name), default="name")),
        limit,
        cap,
        name=attrgetter("label"),
        last_execution_time=lambda each: time_to_string(each.last_execution_time) or NOT_AVAILABLE,
        last_worker_status=lambda each: _STATUSES[each.last_worker_status],
        last_worker_running_time=lambda each: duration(each.last_worker_running_time),
        next_execution_time=lambda each: time_to_string(next_slot(each)) or NOT_AVAILABLE,
    )
    return [table]


def _table(
    header: str, if_empty: str, rows: QuerySet[M], limit: int, cap: int | None, /, **cells: Callable[[M], str]
) -> Table:
    if not isinstance(limit, int) or not 0 <= limit <= 10**9:
        raise InvalidInput(f"The limit must be a number of rows, not {limit!r}.")
    shown = list(rows.order_by("id")[:limit])
    counted = rows if cap is None else rows.values("pk")[: limit + cap]
    return Table(
        header=header,
        columns=[Column(key=key, label=_COLUMNS[key][0], width=_COLUMNS[key][1]) for key in cells],
        rows=[{"task_id": row.pk} | {key: cell(row) for key, cell in cells.items()} for row in shown],
        no_data_message=if_empty,
        left_out=max(counted.count() - limit, 0) if len(shown) == limit else 0,
    )
