"""Storing tasks, in the caller's transaction if there is one."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import msgspec
from django.db import transaction

from tasks_app import signals
from tasks_app.core import codec
from tasks_app.core.options import Moment, TaskOptions, resolved
from tasks_app.engine import bulk, db, hooks, limits, wakeups
from tasks_app.models import FutureTask, WorkerTask
from tasks_app.models.tasks import LiveTask

CHUNK_ROWS = 10_000
CHUNK_BYTES = 4 * 1024 * 1024

_COLUMN_DEFAULTS = {field.name: field.db_default for field in LiveTask._meta.fields if field.has_db_default()}


class Owner(NamedTuple):
    """Whom a task works for, such as a step of a job's run. See `owners`."""

    kind: str
    id: int
    step: int | None = 0  # None for a task that stands alone, and so may be retried alone.


class NewTask(msgspec.Struct, frozen=True):
    """A task whose parts have been checked. `data` is a JSON object, from `TaskType.encode`.

    It holds only what JSON can, since a start mark may have to store it.
    """

    type: str
    data: str = "{}"
    options: TaskOptions = TaskOptions()
    name: str | None = None
    run_after: Moment | None = None
    owner: Owner | None = None
    headers: codec.Object = {}
    external_id: str | None = None


def enqueue(task: NewTask, counting: limits.Scope = limits.Scope.LIVE) -> int:
    """Store a task and return its id. Raise LimitReached if `maximum_parallel_instances` refuses it."""
    admission = transaction.atomic() if task.options.maximum_parallel_instances else nullcontext()
    with _through_middleware(task) as task, admission:
        return _store(task, [task.data], counting)[0]


def enqueue_many(template: NewTask, payloads: Iterable[str]) -> Sequence[int]:
    """Store a task like `template` for each payload, all or none, without holding them all in memory."""
    ids = array("q")
    with _through_middleware(template) as template, transaction.atomic():
        for chunk in _chunks(payloads):
            ids.extend(_store(template, chunk, limits.Scope.LIVE))
    return ids


def enqueue_all(tasks: Sequence[NewTask]) -> list[int]:
    """Store unlike tasks in the caller's transaction. None is refused: over a limit, it waits its turn."""
    if hooks.around_enqueue:
        tasks = [*map(_with_headers, tasks)]
    due = [task for task in tasks if task.run_after is None]
    rows = [{"data": task.data, **_columns(task)} for task in due]
    due_ids = bulk.insert_rows(WorkerTask, rows)
    for queue in {task.options.queue for task in due}:
        wakeups.ring(queue)
    remaining = iter(due_ids)
    ids = [
        next(remaining) if task.run_after is None else _store_for_later(task, [task.data])[0]
        for task in tasks
    ]
    for task, task_id in zip(tasks, ids, strict=True):
        _announce(task, [task_id])
    return ids


def _through_middleware(task: NewTask) -> AbstractContextManager[NewTask]:
    return _wrapped(task) if hooks.around_enqueue else nullcontext(task)


@contextmanager
def _wrapped(task: NewTask) -> Iterator[NewTask]:
    task = msgspec.structs.replace(task, headers={**task.headers})
    with hooks.wrapped(hooks.around_enqueue, task):
        yield task


def _with_headers(task: NewTask) -> NewTask:
    with _wrapped(task) as task:
        return task


def _store(task: NewTask, payloads: list[str], counting: limits.Scope) -> list[int]:
    if limit := task.options.maximum_parallel_instances:
        limits.admit(task.type, task.name, limit, len(payloads), counting)
    if task.run_after is None:
        ids = bulk.insert(WorkerTask, {"data": payloads}, _given(_columns(task)))
        wakeups.ring(task.options.queue)
    else:
        ids = _store_for_later(task, payloads)
    _announce(task, ids)
    return ids


def _store_for_later(task: NewTask, payloads: list[str]) -> list[int]:
    stretches = db.script(db.dialect().reserve_ids, count=len(payloads))
    ids = sorted(task_id for first, last, _ in stretches for task_id in range(first, last + 1))
    when = resolved(task.run_after or 0, now=db.to_datetime(stretches[0][2]))
    wakeups.note_later_task()
    return bulk.insert(FutureTask, {"id": ids, "data": payloads}, {**_columns(task), "execution_time": when})


def _columns(task: NewTask) -> dict[str, Any]:
    by_options = _option_columns(task.options)
    owner_kind, owner_id, owner_step = task.owner or (None, None, None)
    return {
        "type": task.type,
        "name": task.name,
        "limit_key": limits.running_key(task.type, task.name) if by_options["max_running"] else None,
        "headers": codec.encode(task.headers, "headers") if task.headers else None,
        "external_id": task.external_id,
        "owner_kind": owner_kind,
        "owner_id": owner_id,
        "owner_step": owner_step,
        **by_options,
    }


@lru_cache(maxsize=1024)
def _option_columns(options: TaskOptions) -> dict[str, Any]:
    """The options whole, and again as columns those that SQL must see."""
    return {
        "options": options.to_json(),
        "queue": options.queue,
        "priority": options.priority,
        "attempts": options.attempts,
        "alone": options.goes_alone,
        "max_running": options.running_limit,
    }


def _given(columns: dict[str, Any]) -> dict[str, Any]:
    """Leave out what the table would fill in anyway."""
    return {name: value for name, value in columns.items() if value != _COLUMN_DEFAULTS.get(name)}


def _chunks(payloads: Iterable[str]) -> Iterator[list[str]]:
    chunk: list[str] = []
    size = 0
    for payload in payloads:
        chunk.append(payload)
        size += len(payload)
        if size >= CHUNK_BYTES or len(chunk) >= CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _announce(task: NewTask, ids: list[int]) -> None:
    if signals.task_enqueued.receivers:
        # With autocommit off, Django takes callbacks only in an atomic block.
        with nullcontext() if transaction.get_autocommit() else transaction.atomic(savepoint=False):
            for task_id in ids:
                transaction.on_commit(partial(signals.task_enqueued.send_robust, task.type, task_id=task_id))
