"""Reaching the database from wherever calls are made: in a task, in a coroutine, before a migration."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import lru_cache
from typing import TypeVar

from django.db import DatabaseError, Error

from tasks_app.api.context import running
from tasks_app.core.event_loops import is_on_event_loop
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.database.connection import close_idle, engine_connection_as_default
from tasks_app.engine.database.forking import fork_safe, on_temporary_connection, project_is_loading

T = TypeVar("T")

in_worker = False
forking_pid: int | None = None  # Of a worker's main process, whose children must inherit no connection.


def in_callers_transaction(action: Callable[[], T]) -> T:
    """Act in the caller's transaction, if it has one."""
    if in_coroutine():
        if not in_worker and project_is_loading():
            with ThreadPoolExecutor(1, "belfry-calls") as thread:  # No thread may be left at a fork either.
                return thread.submit(copy_context().run, on_temporary_connection, action).result()
        return _thread(os.getpid()).submit(copy_context().run, _on_thread, action).result()
    if in_worker and not db.in_transaction():
        with _engines_connection():  # Django's would be opened, and closed again, for each task.
            return action()
    return _on_callers_connection(action)


@fork_safe
def _on_callers_connection(action: Callable[[], T]) -> T:
    return action()


def outside_task_transaction(action: Callable[[], T]) -> T:
    """In a worker, act outside the task's transaction, as a server of results would, and through outages."""
    if not in_worker or in_coroutine():
        return in_callers_transaction(lambda: db.retry_once(action))
    with _engines_connection():
        return db.retry_through_outages(action) if running.get() else db.retry_once(action)


@contextmanager
def _engines_connection() -> Iterator[None]:
    try:
        with engine_connection_as_default(for_task=running.get() is not None):
            try:
                yield
            except Error as error:
                if db_errors.is_transient(error) and not db.in_transaction():
                    db.disconnect()
                raise
    finally:
        if os.getpid() == forking_pid:
            close_idle()


def cannot_take_writes(error: DatabaseError) -> bool:
    """Whether the database refused because Belfry's tables are not there yet, or because it only reads."""
    return db_errors.meaning(error) is db_errors.Meaning.TABLES_MISSING or db_errors.is_read_only(error)


def in_coroutine() -> bool:
    """Django refuses queries on the thread of an event loop, where `delay()` has always worked."""
    return is_on_event_loop() and "DJANGO_ALLOW_ASYNC_UNSAFE" not in os.environ


@lru_cache(maxsize=1)
def _thread(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "belfry-calls")


def _on_thread(action: Callable[[], T]) -> T:
    with _engines_connection():
        return action()
