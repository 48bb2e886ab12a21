"""Which connection carries a message.

A message never joins its sender's transaction. As with any broker, it leaves at once and no rollback takes it
back, so a view may ask the workers something and wait for their answers.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from celery import signals
from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app.core.django_internals import force_close, is_in_test_case
from tasks_app.core.event_loops import is_on_event_loop
from tasks_app.engine.database import connection as engine
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.database.forking import project_is_loading
from tasks_app.engine.rings import pipes

T = TypeVar("T")
Action = Callable[[BaseDatabaseWrapper], T]

MESSAGES, BINDINGS = "tasks_app_brokermessage", "tasks_app_brokerbinding"
SQLITE_FILE = "broker.sqlite3"
SQLITE_OPTIONS = {"timeout": 30, "init_command": "PRAGMA synchronous=NORMAL"}


class Unavailable(Exception):
    """The database is away or not migrated. To kombu, which then tries again, that is a lost connection."""


class _Process:
    """What the threads of a process share. They take turns, so that one connection serves them all."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.users: set[object] = set()  # While there are any, the connection is kept.
        self.side_file: BaseDatabaseWrapper | None = None

    def disconnect(self) -> None:
        if self.side_file:
            force_close(self.side_file)
            self.side_file = None


_process = _Process()


def keep_connection(user: object) -> None:
    """For a process that lives on messages, such as a worker or Flower."""
    _process.users.add(user)


def release_connection(user: object) -> None:
    with _process.lock:
        _process.users.discard(user)
        if not _process.users:
            _process.disconnect()
            engine.close_idle()


@signals.worker_init.connect
def _keep_for_worker(**_: Any) -> None:
    keep_connection("worker")


@signals.worker_shutdown.connect
def _release_for_worker(**_: Any) -> None:
    release_connection("worker")


def run(action: Action[T]) -> T:
    """Act on a connection that is in no transaction."""
    try:
        # Django refuses to connect on the thread of an event loop, from which Flower sends its commands.
        if is_on_event_loop():
            with ThreadPoolExecutor(1, "belfry-broker") as thread:
                return thread.submit(_run, action, may_borrow=False).result()
        return _run(action, may_borrow=True)
    except Error as error:
        if db_errors.meaning(error) is db_errors.Meaning.PERMANENT:
            raise
        raise Unavailable(str(error)) from error


def _run(action: Action[T], *, may_borrow: bool) -> T:
    callers = connections[DEFAULT_DB_ALIAS]
    if callers.vendor == "sqlite":
        return action(callers) if callers.is_in_memory_db() else _on_side_file(action)  # type: ignore[attr-defined]
    if is_in_test_case(callers):
        return action(callers)  # So that nothing outlasts the test.
    if _process.users:
        with _process.lock:
            return _again_if_stale(lambda: _on_engine_connection(action))
    if may_borrow and _is_free(callers):
        try:
            return _again_if_stale(lambda: _on_borrowed(callers, action))
        except Error as error:
            if not db_errors.is_read_only(error):  # The project may have made its own session read-only.
                raise
    with closing(engine.new_connection()) as momentary:
        return action(momentary)


def _is_free(callers: BaseDatabaseWrapper) -> bool:
    if callers.connection is None:
        return bool(callers.settings_dict["AUTOCOMMIT"]) and not (
            callers.in_atomic_block or project_is_loading()
        )
    return callers.autocommit and not callers.in_atomic_block


def _on_engine_connection(action: Action[T]) -> T:
    with engine.engine_connection() as connection:
        return action(connection)


def _on_borrowed(callers: BaseDatabaseWrapper, action: Action[T]) -> T:
    try:
        return action(callers)
    except Error:
        if callers.connection is not None and not callers.is_usable():
            force_close(callers)
        raise


def _again_if_stale(attempt: Callable[[], T]) -> T:
    """`db.retry_once` would close the default connection, which is not the one that has failed here."""
    try:
        return attempt()
    except Error as error:
        if not db_errors.is_transient(error):
            raise
    return attempt()


def _on_side_file(action: Action[T]) -> T:
    """SQLite has one writer at a time, so in the project's file any transaction would stop all messages."""
    with _process.lock:
        try:
            _process.side_file = _process.side_file or _open_side_file()
            return action(_process.side_file)
        finally:
            if not _process.users:
                _process.disconnect()


def _open_side_file() -> BaseDatabaseWrapper:
    side = engine.new_connection()
    path = pipes.folder() / SQLITE_FILE
    try:
        if not path.exists():
            _make_side_file(path)
    except OSError as error:
        raise Unavailable(str(error)) from error
    side.settings_dict |= {"NAME": str(path), "OPTIONS": SQLITE_OPTIONS}
    return side


def _make_side_file(path: Path) -> None:
    """Its tables are copies of those that the migrations have made. It appears only when it is whole."""
    with closing(engine.new_connection()) as projects:
        db.script_on(projects, [f"SELECT 0 FROM {MESSAGES} LIMIT 0"], {})  # It raises before `migrate`.
        definitions = (
            f"SELECT sql FROM sqlite_master WHERE tbl_name IN ('{MESSAGES}', '{BINDINGS}') ORDER BY rowid"
        )
        schema = [sql for (sql,) in db.script_on(projects, [definitions], {}) if sql]
    draft = pipes.make_folder() / f".{os.getpid()}.{path.name}"
    try:
        draft.touch()
        draft.chmod(pipes.file_mode())
        with closing(engine.new_connection()) as side:
            side.settings_dict |= {"NAME": str(draft), "OPTIONS": SQLITE_OPTIONS}
            db.script_on(side, [*schema, "PRAGMA journal_mode=WAL"], {})
        with suppress(FileExistsError):  # Another process was first.
            path.hardlink_to(draft)
    finally:
        draft.unlink(missing_ok=True)


def _before_fork() -> None:
    """SQLite keeps a record of its locks in memory. A child would inherit that record, but not the locks."""
    if connections.settings[DEFAULT_DB_ALIAS]["ENGINE"].endswith("sqlite3"):
        _process.lock.acquire()
        _process.disconnect()


def _after_fork_in_parent() -> None:
    with suppress(RuntimeError):  # On PostgreSQL it was not taken.
        _process.lock.release()


def _after_fork_in_child() -> None:
    global _process
    is_worker, _process = "worker" in _process.users, _Process()
    if is_worker:
        keep_connection("worker")


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)
