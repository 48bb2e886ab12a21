"""The database connections of tasks. Each task gets a clean session, whatever the one before it did."""

import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from tasks_app.core import django_internals
from tasks_app.engine.database.connection import is_engine_connection
from tasks_app.engine.database.dialects import VENDORS, dialect_of

# What outlasts a transaction: settings, temporary tables, session locks, and code that may make any of them.
_CHANGES_SESSION = re.compile(
    r"""(?:^|;|\*/|--.*\n)\s*(?:set\b(?!\s+(?:local|constraints|transaction)\s)
                               |(?:reset|discard|listen|prepare|declare|load|do|call|pragma|attach|use)\b)
        |\b(?:set_config|setseed|pg_(?:try_)?advisory_lock\w*|get_lock)"?\s*\(
        |\bupdate\s+(?:"?pg_catalog"?\.)?"?pg_settings\b
        |\b(?:create|into)\s+(?:\w+\s+){0,2}temp(?:orary)?\b|\bpg_temp"?\.""",
    re.IGNORECASE | re.VERBOSE,
)
_LONGEST_REMEMBERED = 4096

_thread = threading.local()


class Session:
    """One of Django's connections, which notes whether a statement has changed its session."""

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection
        self.is_changed = False
        self._dialect = dialect_of(connection) if connection.vendor in VENDORS else None
        connection.execute_wrappers.insert(0, self)

    def __call__(self, execute: Callable[..., Any], sql: Any, params: Any, many: bool, context: Any) -> Any:
        text = sql if isinstance(sql, str) else self._text_of(sql)
        if text is None or (_changes_session if len(text) > _LONGEST_REMEMBERED else _remembered)(text):
            self.is_changed = True
        return execute(sql, params, many, context)

    def _text_of(self, sql: Any) -> str | None:
        """The drivers also take bytes and composed statements. None for a form that cannot be read."""
        if isinstance(sql, bytes):
            return sql.decode(errors="replace")
        return sql.as_string(self.connection.connection) if hasattr(sql, "as_string") else None

    def in_transaction(self) -> bool | None:
        """None means that the driver's connection was closed behind Django's back."""
        connection = self.connection
        if connection.in_atomic_block or not (connection.connection and self._dialect):
            return connection.in_atomic_block
        return self._dialect.transaction_is_open(connection.connection)

    def discard(self) -> None:
        with suppress(Error, AttributeError):
            self.connection.connection.close()  # Or Django's pool would hand the session to the next task.
        django_internals.force_close(self.connection)


class Sessions:
    """Those that tasks have opened on this thread. Django's settings say which are kept between tasks."""

    def __init__(self) -> None:
        self.open: list[Session] = []
        # Connected last, so that what the project's own receivers set up is part of a clean session.
        connection_created.connect(_opened)
        _thread.sessions = self
        for connection in connections.all(initialized_only=True):
            if connection.connection:
                self.add(connection)

    @staticmethod
    def of_this_thread() -> "Sessions":
        return getattr(_thread, "sessions", None) or Sessions()

    def add(self, connection: BaseDatabaseWrapper) -> None:
        known = (each for each in connection.execute_wrappers if isinstance(each, Session))
        session = next(known, None) or Session(connection)
        session.is_changed = False
        if session not in self.open:
            self.open = [*self.open, session]

    def end_task(self, *, interrupted: bool = False) -> bool:
        """Close what the next task must not get. Return whether that rolled a transaction back."""
        left_open = False
        for session in self.open:
            in_transaction = session.in_transaction()
            left_open |= bool(in_transaction)
            # An interruption may have cut a conversation with the database short.
            if interrupted or session.is_changed or in_transaction is not False:
                session.discard()
            elif django_internals.is_due_for_review(session.connection):
                with suppress(Error):
                    session.connection.close_if_unusable_or_obsolete()
            if session.connection.connection is None:
                self.open = [each for each in self.open if each is not session]
        return left_open

    def set_aside(self) -> list[Session]:
        """Take from this thread the sessions that only the task which made them so may go on using."""
        private = [each for each in self.open if each.is_changed or each.in_transaction() is not False]
        for session in private:
            self.open.remove(session)
            del connections[session.connection.alias]
        return private

    def close(self) -> None:
        self.end_task(interrupted=True)


def _opened(connection: BaseDatabaseWrapper, **_: Any) -> None:
    if (sessions := getattr(_thread, "sessions", None)) and not is_engine_connection(connection):
        sessions.add(connection)


def _changes_session(sql: str) -> bool:
    return bool(_CHANGES_SESSION.search(sql))


_remembered = lru_cache(maxsize=512)(_changes_session)
