"""Enqueueing: middleware, admission and batches around the storing, in the caller's transaction if any."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import msgspec
from django.db import transaction

from tasks_app import signals
from tasks_app.core import features
from tasks_app.engine import admission, hooks, loading, storing
from tasks_app.engine.new_tasks import NewTask

CHUNK_ROWS = 10_000
CHUNK_BYTES = 4 * 1024 * 1024


@loading.leaves_no_session
def enqueue(task: NewTask, counting: admission.Scope = admission.Scope.LIVE) -> int:
    """Store a task and return its id. Raise LimitReached if `maximum_parallel_instances` refuses it."""
    is_counted = task.options.maximum_parallel_instances or _is_member(task)
    together = transaction.atomic() if is_counted else nullcontext()
    with _through_middleware(task) as task, together:
        return _store(task, [task.data], counting)[0]


@loading.leaves_no_session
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
        tasks = [*map(past_middleware, tasks)]
    members = Counter(task.owner[:2] for task in tasks if task.owner and _is_member(task))
    for (kind, owner_id), count in sorted(members.items()):
        hooks.memberships[kind].join(owner_id, count, may_refuse)
    ids = storing.store_unlike(tasks)
    for task, task_id in zip(tasks, ids, strict=True):
        _announce(task, [task_id])
    return ids


def past_middleware(task: NewTask) -> NewTask:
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
    return task.owner.kind in hooks.memberships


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


def _store(task: NewTask, payloads: list[str], counting: admission.Scope) -> list[int]:
    if limit := task.options.maximum_parallel_instances:
        admission.admit(task.type, task.name, limit, len(payloads), counting)
    if task.owner and _is_member(task):
        hooks.memberships[task.owner.kind].join(task.owner.id, len(payloads), True)
    ids = storing.store_alike(task, payloads)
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
