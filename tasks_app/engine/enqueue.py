"""Storing tasks, in the caller's transaction if there is one."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

import msgspec
from django.db import transaction

from tasks_app import signals
from tasks_app.core import codec
from tasks_app.core.notation import parse_id
from tasks_app.core.options import Moment, TaskOptions, resolved
from tasks_app.engine import admission, bulk, db, hooks, wakeups
from tasks_app.engine.gate import fairness, keys
from tasks_app.exceptions import InvalidInput
from tasks_app.models import FutureTask, WorkerTask
from tasks_app.models.tasks import BATCH, LiveTask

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
    known_keys: keys.Keys | None = None


class _Batch(Protocol):
    @property
    def owner(self) -> Owner: ...


BatchReference = _Batch | int


def batch_owner(batch: object) -> Owner:
    """The owner for a member of a `Batch`, which may be given by its id."""
    if isinstance(owner := getattr(batch, "owner", None), Owner):
        return owner
    if (batch_id := parse_id(str(batch))) is None:
        raise InvalidInput(f"Expected a Batch or its id, not {batch!r}.")
    return Owner(BATCH, batch_id, None)


def with_keys(task: NewTask) -> NewTask:
    """Make the task's keys now, for one that is stored later, where a key that fails could tell nobody."""
    return msgspec.structs.replace(task, known_keys=_keys(task, task.data)) if task.options.has_keys else task


def enqueue(task: NewTask, counting: admission.Scope = admission.Scope.LIVE) -> int:
    """Store a task and return its id. Raise LimitReached if `maximum_parallel_instances` refuses it."""
    is_counted = task.options.maximum_parallel_instances or _is_member(task)
    together = transaction.atomic() if is_counted else nullcontext()
    with _through_middleware(task) as task, together:
        return _store(task, [task.data], counting)[0]


def enqueue_many(template: NewTask, payloads: Iterable[str]) -> Sequence[int]:
    """Store a task like `template` for each payload, all or none, without holding them all in memory."""
    ids = array("q")
    with _through_middleware(template) as template, transaction.atomic():
        for chunk in _chunks(payloads):
            ids.extend(_store(template, chunk, admission.Scope.LIVE))
    return ids


def enqueue_all(tasks: Sequence[NewTask], *, may_refuse: bool = False) -> list[int]:
    """Store unlike tasks in the caller's transaction. None is refused: over a limit, it waits its turn.

    Only with `may_refuse` does a batch that is over refuse its members. Otherwise it goes on.
    """
    if _has_middleware():
        tasks = [*map(_with_headers, tasks)]
    members = Counter(task.owner[:2] for task in tasks if task.owner and _is_member(task))
    for (kind, owner_id), count in sorted(members.items()):
        hooks.memberships[kind].join(owner_id, count, may_refuse)
    due = iter(_store_all_due([task for task in tasks if task.run_after is None]))
    later = iter(_store_all_for_later([task for task in tasks if task.run_after is not None]))
    ids = [next(due if task.run_after is None else later) for task in tasks]
    for task, task_id in zip(tasks, ids, strict=True):
        _announce(task, [task_id])
    return ids


def _is_member(task: NewTask) -> bool:
    return task.owner is not None and task.owner.kind in hooks.memberships


def _has_middleware() -> bool:
    for prepare in hooks.before_enqueue:
        prepare()
    return bool(hooks.around_enqueue)


def _through_middleware(task: NewTask) -> AbstractContextManager[NewTask]:
    return _wrapped(task) if _has_middleware() else nullcontext(task)


@contextmanager
def _wrapped(task: NewTask) -> Iterator[NewTask]:
    task = msgspec.structs.replace(task, headers={**task.headers})
    with hooks.wrapped(hooks.around_enqueue, task):
        yield task


def _with_headers(task: NewTask) -> NewTask:
    with _wrapped(task) as task:
        return task


def _store(task: NewTask, payloads: list[str], counting: admission.Scope) -> list[int]:
    if limit := task.options.maximum_parallel_instances:
        admission.admit(task.type, task.name, limit, len(payloads), counting)
    if task.owner and _is_member(task):
        hooks.memberships[task.owner.kind].join(task.owner.id, len(payloads), True)
    if task.run_after is None:
        ids = _store_due(task, payloads)
        wakeups.ring(task.options.queue)
    else:
        ids = _store_for_later(task, payloads)
    _announce(task, ids)
    return ids


def _store_due(task: NewTask, payloads: list[str]) -> list[int]:
    columns, shared, options = _by_payload(task, payloads), _given(_columns(task)), task.options
    if options.fair and len(payloads) == 1:  # In the same round trip.
        row = shared | {name: values[0] for name, values in columns.items()}
        turn = fairness.next_turn("%(fair_key)s", fairness.lane(options.queue, options.priority))
        return [bulk.insert_one(WorkerTask, row, turn=turn)]
    if options.fair:
        columns["turn"] = fairness.turns_for(
            (key, options.queue, options.priority) for key in columns["fair_key"]
        )
    return bulk.insert(WorkerTask, columns, shared)


def _store_for_later(task: NewTask, payloads: list[str]) -> list[int]:
    columns = _by_payload(task, payloads)
    ids, now = _reserve_for_later(len(payloads))
    shared = {**_columns(task), "execution_time": _execution_time(task, now)}
    return bulk.insert(FutureTask, {"id": ids, **columns}, shared)


def _store_all_due(tasks: list[NewTask]) -> list[int]:
    rows = _rows(tasks)
    if any(task.options.fair for task in tasks):
        turns = fairness.turns_for((row["fair_key"], row["queue"], row["priority"]) for row in rows)
        for row, turn in zip(rows, turns, strict=True):
            row["turn"] = turn
    ids = bulk.insert_rows(WorkerTask, rows)
    for queue in {task.options.queue for task in tasks}:
        wakeups.ring(queue)
    return ids


def _store_all_for_later(tasks: list[NewTask]) -> list[int]:
    if rows := _rows(tasks):
        ids, now = _reserve_for_later(len(tasks))
        for row, task, task_id in zip(rows, tasks, ids, strict=True):
            row.update(id=task_id, execution_time=_execution_time(task, now))
    return bulk.insert_rows(FutureTask, rows)


def _reserve_for_later(count: int) -> tuple[list[int], datetime]:
    """Return ids from the worker table's sequence, and the database's time."""
    stretches = db.script(db.dialect().reserve_ids, count=count)
    wakeups.note_later_task()
    ids = sorted(task_id for first, last, _ in stretches for task_id in range(first, last + 1))
    return ids, db.to_datetime(stretches[0][2])


def _execution_time(task: NewTask, now: datetime) -> datetime:
    when = resolved(task.run_after or 0, now)
    # One that expires has not been waiting since a time that was past already.
    return max(when, now) if task.options.expires else when


def _rows(tasks: list[NewTask]) -> list[dict[str, Any]]:
    rows = [{"data": task.data, **_columns(task)} for task in tasks]
    if any(task.options.has_keys for task in tasks):
        for row, task in zip(rows, tasks, strict=True):
            row.update(_keys(task, task.data)._asdict())
    return rows


def _by_payload(task: NewTask, payloads: list[str]) -> dict[str, Sequence[Any]]:
    if not task.options.has_keys:
        return {"data": payloads}
    columns = zip(keys.Keys._fields, zip(*[_keys(task, data) for data in payloads], strict=True), strict=True)
    return {"data": payloads, **{name: values for name, values in columns if values[0] is not None}}


def _keys(task: NewTask, data: str) -> keys.Keys:
    return task.known_keys or keys.of_call(task.type, data, task.options)


def _columns(task: NewTask) -> dict[str, Any]:
    by_options = _option_columns(task.options)
    owner_kind, owner_id, owner_step = task.owner or (None, None, None)
    return {
        "type": task.type,
        "name": task.name,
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
