"""A call is part of its caller's transaction. Code written for a broker must not hang or fail on that."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from celery import states
from celery.result import ResultSet
from django.db import DEFAULT_DB_ALIAS, DatabaseError, Error, connections, transaction

from tasks_app.celery import database
from tasks_app.core.django_internals import commit_callbacks, is_in_test_case
from tasks_app.engine import control, db
from tasks_app.engine.enqueue import enqueue, enqueue_all
from tasks_app.engine.new_tasks import NewTask
from tasks_app.exceptions import WrongState

# One look at the state of an uncommitted call is harmless. Looks that go on are a loop that cannot end.
POLLS_BEFORE_REFUSAL = 3
SECONDS_BEFORE_REFUSAL = 2.0

logger = logging.getLogger("belfry")


class _Uncommitted:
    """Waits among the commit's callbacks, which Django lets go of when it rolls back."""

    def __init__(self, call: NewTask, *, is_in_test: bool) -> None:
        self._is_in_test = is_in_test
        self.type, self.id, self.headers = call.type, call.external_id, call.headers
        self.is_committed = False
        self.polls: list[float] = []

    def __call__(self) -> None:
        self.is_committed = True

    def __del__(self) -> None:
        if not (self.is_committed or self._is_in_test):
            logger.warning("A rollback dropped the call of %s[%s].", self.type, self.id)


def store(calls: Sequence[NewTask]) -> bool:
    """Store calls, all or none. Return False if the database cannot take them from this caller."""
    return database.as_caller(partial(_store, calls))


def _store(calls: Sequence[NewTask]) -> bool:
    connection = connections[DEFAULT_DB_ALIAS]
    if not (_is_sound(connection) if connection.in_atomic_block else _can_connect(connection)):
        return False
    try:
        if connection.in_atomic_block:
            # A refusal must not break the caller's transaction. One that has taken a call will take more.
            with nullcontext() if any(_uncommitted(connection)) else transaction.atomic():
                _enqueue(calls)
            for call in calls:
                transaction.on_commit(_Uncommitted(call, is_in_test=is_in_test_case(connection)))
        else:
            _enqueue_on_any_connection(calls, connection)
    except DatabaseError as error:
        if not database.cannot_take_writes(error):
            raise
        logger.info("The call of %s goes to the broker: %s", calls[0].type, error)
        return False
    return True


def _enqueue(calls: Sequence[NewTask]) -> None:
    if len(calls) == 1:
        enqueue(calls[0])
    else:
        with transaction.atomic(savepoint=False):
            enqueue_all(calls, may_refuse=True)


def _enqueue_on_any_connection(calls: Sequence[NewTask], connection: Any) -> None:
    """A process that only makes calls has no requests, after which Django would replace a dead connection."""
    try:
        _enqueue(calls)
    except db.OUTAGES:
        if not connection.autocommit or (connection.connection and connection.is_usable()):
            raise
        db.disconnect()
        if control.id_for(str(calls[0].external_id)) is None:
            _enqueue(calls)


def _is_sound(connection: Any) -> bool:
    if connection.needs_rollback or connection.connection is None:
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
    # The later links of a canvas travel with the first.
    return own or next((call for call in calls if str(getattr(result, "id", "?")) in str(call.headers)), None)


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
