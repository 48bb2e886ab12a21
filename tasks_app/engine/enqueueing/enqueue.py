"""Enqueueing: middleware, admission and batches around the storing, in the caller's transaction if any."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import datetime
from functools import lru_cache, partial
from itertools import repeat
from typing import Any

import msgspec
from django.db import transaction

from tasks_app import signals
from tasks_app.core import codec, features
from tasks_app.core.options import TaskOptions, resolved
from tasks_app.engine import hooks
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.forking import fork_safe
from tasks_app.engine.enqueueing import admission
from tasks_app.engine.gate import fairness
from tasks_app.engine.rings import wakeups
from tasks_app.engine.tasks import keys, memberships
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.models import FutureTask, WorkerTask
from tasks_app.models.tasks import LiveTask, claimed_with

CHUNK_ROWS = 10_000
CHUNK_BYTES = 4 * 1024 * 1024


@fork_safe
def enqueue(task: NewTask, counting: admission.Scope = admission.Scope.LIVE) -> int:
    """Store a task and return its id. Raise LimitReached if `maximum_parallel_instances` refuses it."""
    is_counted = task.options.maximum_parallel_instances or _is_member(task)
    together = transaction.atomic() if is_counted else nullcontext()
    with _through_middleware(task) as task, together:
        return _store(task, [task.data], counting)[0]


@fork_safe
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
        tasks = [*map(apply_middleware, tasks)]
    members = Counter(task.owner[:2] for task in tasks if task.owner and _is_member(task))
    for (kind, owner_id), count in sorted(members.items()):
        memberships.by_owner_kind[kind].join(owner_id, count, may_refuse)
    ids = store_unlike(tasks)
    for task, task_id in zip(tasks, ids, strict=True):
        _announce(task, [task_id])
    return ids


def apply_middleware(task: NewTask) -> NewTask:
    """Let the middleware add to a task, or refuse it, here and now. `enqueue_all` will not ask it again."""
    if task.has_met_middleware or not _has_middleware():
        return task
    with _wrapped(task) as task:
        pass
    return msgspec.structs.replace(task, has_met_middleware=True)


def _is_member(task: NewTask) -> bool:
    if task.owner is None:
        return False
    features.load()
    return task.owner.kind in memberships.by_owner_kind


def _has_middleware() -> bool:
    for prepare in hooks.before_enqueue:
        prepare()
    return bool(hooks.around_enqueue)


def _through_middleware(task: NewTask) -> AbstractContextManager[NewTask]:
    return _wrapped(task) if _has_middleware() else nullcontext(task)


@contextmanager
def _wrapped(task: NewTask) -> Iterator[NewTask]:
    task = msgspec.structs.replace(task, headers={**task.headers})
    with hooks.enter_chain(hooks.around_enqueue, task):
        yield task


def _store(task: NewTask, payloads: list[str], counting: admission.Scope) -> list[int]:
    if limit := task.options.maximum_parallel_instances:
        admission.admit(task.type, task.name, limit, len(payloads), counting)
    if task.owner and _is_member(task):
        memberships.by_owner_kind[task.owner.kind].join(task.owner.id, len(payloads), True)
    ids = store_alike(task, payloads)
    _announce(task, ids)
    return ids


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


Varying = dict[str, Sequence[Any]]  # Columns with a value for each row.

_COLUMN_DEFAULTS = {field.name: field.db_default for field in LiveTask._meta.fields if field.has_db_default()}


def store_alike(task: NewTask, payloads: list[str]) -> list[int]:
    """Store a task for each payload, and return their ids."""
    varying: Varying = {"data": [*map(task.stored, payloads)] if task.options.encrypt else payloads}
    if task.options.has_keys:
        varying |= _key_columns([*map(task.keys_for, payloads)])
    if task.run_after is None:
        return _store_due(varying, _columns(task))
    return _store_for_later(varying, _columns(task), [task])


def store_unlike(tasks: Sequence[NewTask]) -> list[int]:
    due = [task for task in tasks if task.run_after is None]
    later = [task for task in tasks if task.run_after is not None]
    due_ids = iter(_store_due(_all_columns(due), {}) if due else ())
    later_ids = iter(_store_for_later(_all_columns(later), {}, later) if later else ())
    return [next(due_ids if task.run_after is None else later_ids) for task in tasks]


def columns_of(task: NewTask) -> bulk.Values:
    """Return all the columns that a call decides, but for its arguments."""
    return _columns(task) | task.keys_for(task.data)._asdict()


def _store_due(varying: Varying, shared: bulk.Values) -> list[int]:
    queues, priorities = (varying.get(name) or repeat(shared[name]) for name in ("queue", "priority"))
    places = [*zip(varying.get("fair_key", ()), queues, priorities, strict=False)]
    computed = {}
    # A lone fair task works out its virtual time within its INSERT, and saves a round trip. A caller enqueues
    # a fifth more of them a second for that, and two thirds more with the database 1 ms away.
    if len(places) == 1:
        computed["virtual_time"] = fairness.next_virtual_time("%(fair_key)s", fairness.lane(*places[0][1:]))
    elif places:
        varying = varying | {"virtual_time": fairness.virtual_times(places)}
    with_work = {*varying.get("queue", ())} or {shared["queue"]}
    ring = wakeups.ring_statements(with_work)
    ids = bulk.insert(WorkerTask, varying, _given(shared), computed=computed, then=ring or ())
    if ring is None:
        for queue in with_work:
            wakeups.ring(queue)
    return ids


def _store_for_later(varying: Varying, shared: bulk.Values, tasks: list[NewTask]) -> list[int]:
    """`tasks` has one for each row, or one for all. The ids come from the worker table's sequence."""
    ids, now = _reserve_ids(len(varying["data"]))
    times = [_execution_time(task, now) for task in tasks] * (len(ids) // len(tasks))
    wakeups.note_later_task()
    return bulk.insert(FutureTask, {"id": ids, "execution_time": times, **varying}, shared)


def _reserve_ids(count: int) -> tuple[list[int], datetime]:
    """Return the ids, and the database's time."""
    if stretches := db.script(db.dialect().reserve_ids, count=count):
        ids = sorted(task_id for first, last, _ in stretches for task_id in range(first, last + 1))
        return ids, db.to_datetime(stretches[0][2])
    # A role with only the rights that Django needs gets ids by inserting rows, which nobody else ever sees.
    with transaction.atomic():
        ids = bulk.insert(WorkerTask, {"type": [""] * count}, {"data": "{}", "options": "{}"})
        db.query(f"DELETE FROM {WorkerTask._meta.db_table} WHERE id {db.among(ids)}")
        return ids, db.now()


def _execution_time(task: NewTask, now: datetime) -> datetime:
    when = resolved(task.run_after or 0, now)
    # One that expires has not been waiting since a time that was past already.
    return max(when, now) if task.options.expires else when


def _all_columns(tasks: list[NewTask]) -> Varying:
    columns = bulk.transposed([{"data": task.stored(task.data), **_columns(task)} for task in tasks])
    if any(task.options.has_keys for task in tasks):
        columns |= _key_columns([task.keys_for(task.data) for task in tasks])
    return columns


def _key_columns(of_rows: list[keys.Keys]) -> Varying:
    columns = zip(keys.Keys._fields, zip(*of_rows, strict=True), strict=True)
    return {name: values for name, values in columns if any(values)}


def _columns(task: NewTask) -> bulk.Values:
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
def _option_columns(options: TaskOptions) -> bulk.Values:
    """The options whole, and again as columns those that SQL must see."""
    return {
        "options": options.to_json(),
        "queue": options.queue,
        "priority": options.priority,
        "attempts": options.attempts,
        "max_running": options.running_limit,
    }


def _given(columns: bulk.Values) -> bulk.Values:
    """Leave out what the table would fill in anyway."""
    return {name: value for name, value in columns.items() if value != _COLUMN_DEFAULTS.get(name)}


def enqueue_before_settling(task: ClaimedTask, sends: Sequence[NewTask], headers: codec.Object) -> bool:
    """Store what a running task sends, once, with new headers that note it. False if its lock is gone."""
    row = WorkerTask.objects.filter(claimed_with(task.token), id=task.id)
    with db.transaction():
        if row.exclude(headers=headers).update(headers=headers):
            enqueue_all(sends)
            return True
        return row.exists()
