"""Every use of a private part of Django and asgiref. Each has a test that fails when the part changes."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from typing import Any

from asgiref import sync
from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext
from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import QuerySet
from django.db.utils import DatabaseErrorWrapper


class DriverCalls(DatabaseErrorWrapper):
    """Shows another thread whether a connection is waiting for its driver, and in which call."""

    count = 0
    depth = 0

    @classmethod
    def of(cls, connection: BaseDatabaseWrapper) -> "DriverCalls":
        calls = vars(connection)["wrap_database_errors"] = cls(connection)
        return calls

    def __enter__(self) -> None:
        self.count += 1
        self.depth += 1

    def __exit__(self, *exception: Any) -> None:
        self.depth -= 1
        super().__exit__(*exception)


def driver_call(connection: BaseDatabaseWrapper) -> DatabaseErrorWrapper:
    """A block in which the driver is used directly, and its errors become Django's."""
    return connection.wrap_database_errors


def commit_callbacks(connection: BaseDatabaseWrapper) -> Iterator[Callable[[], object]]:
    """What `on_commit` has been given in the open transaction."""
    return (callback for _savepoints, callback, *_ in connection.run_on_commit)


def latest_commit_callbacks(connection: BaseDatabaseWrapper) -> Iterator[Callable[[], object]]:
    """Like `commit_callbacks`, with the latest first."""
    return (callback for _savepoints, callback, *_ in reversed(connection.run_on_commit))


def atomic_depth(connection: BaseDatabaseWrapper) -> int:
    return len(connection.atomic_blocks)


def is_under_test() -> bool:
    """Whether Django's test runner or pytest-django has set up its environment in this process."""
    return hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data")


def is_in_test_case(connection: BaseDatabaseWrapper) -> bool:
    """Whether the open transaction is that of a test, which is always rolled back."""
    return bool(connection.atomic_blocks and vars(connection.atomic_blocks[0]).get("_from_testcase"))


def force_close(connection: BaseDatabaseWrapper) -> None:
    """Close a connection so that its next use opens another, even if an atomic block was never left."""
    connection.in_atomic_block = False
    connection.atomic_blocks = []
    with suppress(Error):
        connection.close()


def forget_connection_pools() -> None:
    """Django keeps its pools on a class. A forked child has their sockets, and no thread to open others."""
    for connection in connections.all():
        getattr(connection, "_connection_pools", {}).clear()


def is_due_for_review(connection: BaseDatabaseWrapper) -> bool:
    """Whether `close_if_unusable_or_obsolete`, which takes microseconds, would do anything."""
    is_old = connection.close_at is not None and time.monotonic() >= connection.close_at
    was_checked = connection.health_check_enabled and connection.health_check_done
    return is_old or was_checked or connection.errors_occurred or not connection.autocommit


def set_return_value(task_result: object, value: object) -> None:
    """The Tasks API gives its backends no other way."""
    object.__setattr__(task_result, "_return_value", value)


_SYNC_CALLS = ThreadSensitiveContext()


def route_sync_calls(executor: Executor) -> None:
    """Have `sync_to_async` use this executor, in this context and in those that are copied from it."""
    SyncToAsync.context_to_thread_executor[_SYNC_CALLS] = executor
    SyncToAsync.thread_sensitive_context.set(_SYNC_CALLS)
    AsyncToSync.executors.current = None  # That of an `async_to_sync` further out would come first.


def adopt_locals() -> None:
    """Show this thread what another has set on asgiref's `Local`s in this context, such as the language."""
    sync._restore_context(copy_context())


def has_savepoint(connection: BaseDatabaseWrapper, name: str) -> bool:
    return name in connection.savepoint_ids


@contextmanager
def savepoint_made_by_block(
    connection: BaseDatabaseWrapper, name: str, undone_by: tuple[type[Exception], ...]
) -> Iterator[None]:
    """Like a nested `atomic`, without its two round trips. The commit releases the savepoint."""
    connection.savepoint_ids.append(name)
    try:
        yield
    except undone_by:
        connection.needs_rollback = False
        connection.savepoint_rollback(name)
        raise
    finally:
        connection.savepoint_ids.pop()


def is_sliced(queryset: QuerySet[Any]) -> bool:
    return queryset.query.is_sliced


def chosen_order(queryset: QuerySet[Any]) -> list[object]:
    """The order that was asked of this very queryset, which leaves out its model's `Meta.ordering`."""
    query = queryset.query
    return [*query.order_by, *query.extra_order_by, *([] if query.standard_ordering else ["reversed"])]
