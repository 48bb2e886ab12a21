"""A call is part of its caller's transaction. Code written for a broker must not hang or fail on that."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from celery import states
from celery.result import ResultSet
from django.db import DEFAULT_DB_ALIAS, DatabaseError, Error, connections, transaction

from tasks_app.api import asynchronous
from tasks_app.celery import database
from tasks_app.celery.canvases.recording import Recorder
from tasks_app.celery.messages import HEADER
from tasks_app.core.django_internals import commit_callbacks, is_in_test_case
from tasks_app.engine import control
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.enqueueing.enqueue import enqueue, enqueue_all
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import WrongState
from tasks_app.models import CanvasPart

# One look at the state of an uncommitted call is harmless. Looks that go on are a loop that cannot end.
POLLS_BEFORE_REFUSAL = 3
SECONDS_BEFORE_REFUSAL = 2.0
MOST_COMPARED = 10_000  # A statement takes only so many parameters.

logger = logging.getLogger("belfry")


class _Kind(NamedTuple):
    """Calls of one kind are stored by the same statements."""

    is_for_later: bool
    has_owner: bool
    is_fair: bool
    is_counted: bool


class _Uncommitted:
    """Waits among the commit's callbacks, which Django lets go of when it rolls back."""

    def __init__(self, call: NewTask, kinds_taken: set[_Kind], *, is_in_test: bool) -> None:
        self.kinds_taken = kinds_taken  # Shared by all the calls of one transaction.
        self._is_in_test = is_in_test
        self.type, self.id, self.headers = call.type, call.external_id, call.headers
        self.is_committed = False
        self.polls: list[float] = []

    def __call__(self) -> None:
        self.is_committed = True

    def __del__(self) -> None:
        if not (self.is_committed or self._is_in_test):
            logger.warning("A rollback dropped the call of %s[%s].", self.type, self.id)


def store(calls: Sequence[NewTask], recorder: Recorder | None = None) -> bool:
    """Store calls, all or none. Return False if the database cannot take them from this caller."""
    return try_to_write(f"The call of {calls[0].type}", partial(_store, calls, recorder))


def try_to_write(subject: str, write: Callable[[], object]) -> bool:
    """Write as the caller. Return False in the cases in which a call goes to the broker instead.

    In a transaction, `write` must use a savepoint if it could be refused.
    """
    if database.in_coroutine() and asynchronous.has_transaction():
        raise WrongState(
            f"{subject} cannot reach the transaction of this batch or atomic task from a coroutine, "
            "so a rollback would not drop it. Await adelay() or aapply_async()."
        )
    return database.in_callers_transaction(partial(_try_to_write, subject, write))


def _try_to_write(subject: str, write: Callable[[], object]) -> bool:
    connection = connections[DEFAULT_DB_ALIAS]
    if not (_is_sound(connection) if connection.in_atomic_block else _can_connect(connection)):
        return False
    try:
        write()
    except DatabaseError as error:
        # If the error has cost the caller its transaction, the caller must hear of it, whatever it was.
        is_lost = connection.in_atomic_block and not _is_sound(connection)
        if is_lost or not database.cannot_take_writes(error):
            raise
        level = logging.INFO if db_errors.is_read_only(error) else logging.WARNING
        logger.log(level, "%s goes to the broker: %s", subject, error)
        return False
    return True


def _store(calls: Sequence[NewTask], recorder: Recorder | None) -> None:
    connection = connections[DEFAULT_DB_ALIAS]
    if not connection.in_atomic_block:
        _enqueue_on_any_connection(calls, recorder, connection)
        return
    # If the database refuses the call, as when a table is missing, the caller's transaction must stay usable,
    # and that takes a savepoint. But a savepoint costs two round trips. So it is left out once this
    # transaction has stored a call of the same kind, which needed the same tables and rights.
    taken, kinds = _kinds_taken(connection), {*map(_kind, calls)}
    with nullcontext() if kinds <= taken else transaction.atomic():
        _enqueue(calls, recorder)
    taken |= kinds
    for call in calls:
        transaction.on_commit(_Uncommitted(call, taken, is_in_test=is_in_test_case(connection)))


def may_commit() -> bool:
    """Whether the caller is in a transaction that is neither broken nor the one around a test."""
    connection = connections[DEFAULT_DB_ALIAS]
    return connection.in_atomic_block and _is_sound(connection) and not is_in_test_case(connection)


def send_on_commit(task_type: str, call_id: str, send: Callable[[], None]) -> None:
    """For a call that is too large to be stored. Its caller counts on the transaction, as for any other."""
    call = NewTask(task_type, external_id=call_id, headers={HEADER: {}})
    transaction.on_commit(_Uncommitted(call, _kinds_taken(connections[DEFAULT_DB_ALIAS]), is_in_test=False))
    transaction.on_commit(send)


def _kinds_taken(connection: Any) -> set[_Kind]:
    earlier = next(_uncommitted(connection), None)
    return earlier.kinds_taken if earlier else set()


def _kind(call: NewTask) -> _Kind:
    options = call.options
    return _Kind(
        is_for_later=call.run_after is not None,
        has_owner=bool(call.owner),
        is_fair=bool(options.fair),
        is_counted=bool(options.maximum_parallel_instances),
    )


def _enqueue(calls: Sequence[NewTask], recorder: Recorder | None) -> None:
    with recorder.saving(calls) if recorder else nullcontext(calls) as tasks:
        if len(tasks) == 1:
            enqueue(tasks[0])
        else:
            with transaction.atomic(savepoint=False):
                enqueue_all(tasks, may_refuse=True)


def _enqueue_on_any_connection(calls: Sequence[NewTask], recorder: Recorder | None, connection: Any) -> None:
    """A process that only makes calls has no requests, after which Django would replace a dead connection."""
    began = time.monotonic()
    try:
        _enqueue(calls, recorder)
    except Error:
        if not connection.autocommit or (connection.connection and connection.is_usable()):
            raise
        db.disconnect()
        # The calls may have been committed just before the connection broke. A task that is older than
        # this call proves nothing, since a caller may use an id again.
        if not control.was_stored_since(str(calls[0].external_id), began):
            _enqueue(calls, recorder)


def _is_sound(connection: Any) -> bool:
    if connection.get_rollback() or connection.connection is None:
        return False
    return not db.dialect().transaction_has_failed(connection.connection)


def _can_connect(connection: Any) -> bool:
    try:
        if connection.connection is None:
            connection.ensure_connection()
    except Exception as error:  # Also from a test runner that forbids the database.
        level = logging.WARNING if isinstance(error, Error) else logging.INFO
        logger.log(level, "A call goes to the broker, since the database is not available: %s", error)
        return False
    return True


def _uncommitted(connection: Any) -> Iterator[_Uncommitted]:
    callbacks = commit_callbacks(connection)
    return (each for each in callbacks if isinstance(each, _Uncommitted) and not each.is_committed)


def _blocking(result: Any) -> _Uncommitted | None:
    """Return a call of the open transaction that this result waits for."""
    connection = connections[DEFAULT_DB_ALIAS]
    if not (calls := [*_uncommitted(connection)] if connection.in_atomic_block else []):
        return None
    if connection.vendor == "sqlite":
        return calls[0]  # No worker can write meanwhile.
    ids = set(_ids(result))
    own = next((call for call in calls if call.id in ids), None)
    if own or not (canvases := [call for call in calls if "canvas_id" in call.headers[HEADER]]):
        return own
    # The id may be that of a later link, which an uncommitted call is to send.
    parts = CanvasPart.objects.filter(canvas__parts__external_id=str(getattr(result, "id", "")))
    first = parts.filter(external_id__in=[call.id for call in canvases[:MOST_COMPARED]]).first()
    return next((call for call in canvases if first and call.id == first.external_id), None)


def _ids(result: Any) -> Iterator[str]:
    while result is not None:
        if isinstance(result, ResultSet):
            for member in result:
                yield from _ids(member)
        else:
            yield str(result.id)
        result = result.parent


def _refusal(call: _Uncommitted) -> WrongState:
    return WrongState(
        f"No worker can see {call.type}[{call.id}] before the transaction that made the call commits, so "
        "waiting for it there would never end. Wait outside the transaction, or give the call durable=False."
    )


def wait_unless_uncommitted(wait: Callable[..., Any], result: Any, *args: Any, **kwargs: Any) -> Any:
    if not getattr(result, "ignored", False) and (call := _blocking(result)) and not result.ready():
        raise _refusal(call)
    return wait(result, *args, **kwargs)


def read_state(read: Callable[..., Any], result: Any) -> Any:
    meta = read(result)
    if meta["status"] not in states.READY_STATES and (call := _blocking(result)):
        call.polls.append(now := time.monotonic())
        if len(call.polls) > POLLS_BEFORE_REFUSAL and now - call.polls[0] > SECONDS_BEFORE_REFUSAL:
            raise _refusal(call)
    return meta
