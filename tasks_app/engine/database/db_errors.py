"""What a database error means, and so what to do about it.

An exception's class does not say. `OperationalError` is a lost connection, but also a value that is too long
for an index. `ProgrammingError` is a missing table, but also a missing right. So errors are told apart here
and nowhere else, by PostgreSQL's SQLSTATE or SQLite's result code.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

from django.db import Error, InterfaceError, OperationalError


class Meaning(Enum):
    OUTAGE = "outage"
    """The database is away, full or read-only. Wait for it."""
    CONFLICT = "conflict"
    """Another session was in the way. Try again."""
    TOO_SLOW = "too slow"
    """The statement was cancelled, as by `statement_timeout`. Try again, on a smaller set if there is one."""
    TABLES_MISSING = "tables missing"
    """The migrations have not run yet."""
    PERMANENT = "permanent"
    """The same statement would fail again. Raise or report it."""


_READ_ONLY = "25006"
_LOCK_NOT_AVAILABLE = "55P03"

# A whole code is looked up first, and then its class, which is its first two characters.
_POSTGRESQL = {
    "08": Meaning.OUTAGE,  # connection_exception
    _READ_ONLY: Meaning.OUTAGE,  # A standby, as for a moment during a failover.
    "25P03": Meaning.OUTAGE,  # idle_in_transaction_session_timeout, which ends the session
    "25P04": Meaning.TOO_SLOW,  # transaction_timeout
    "26000": Meaning.CONFLICT,  # A prepared statement has been dropped, and the next try does without it.
    "40001": Meaning.CONFLICT,  # serialization_failure
    "40003": Meaning.OUTAGE,  # statement_completion_unknown
    "40P01": Meaning.CONFLICT,  # deadlock_detected
    "42703": Meaning.TABLES_MISSING,  # undefined_column
    "42P01": Meaning.TABLES_MISSING,  # undefined_table
    "53": Meaning.OUTAGE,  # insufficient_resources: disk, memory or connections
    "53400": Meaning.TOO_SLOW,  # configuration_limit_exceeded, such as temp_file_limit
    "55006": Meaning.CONFLICT,  # object_in_use
    _LOCK_NOT_AVAILABLE: Meaning.CONFLICT,
    "57": Meaning.OUTAGE,  # operator_intervention: a shutdown, a restart or a terminated session
    "57014": Meaning.TOO_SLOW,  # query_canceled
    "58": Meaning.OUTAGE,  # system_error, such as one of the server's disk
}
_SQLITE = {
    "SQLITE_BUSY": Meaning.CONFLICT,
    "SQLITE_LOCKED": Meaning.CONFLICT,
    "SQLITE_PROTOCOL": Meaning.CONFLICT,
    "SQLITE_SCHEMA": Meaning.CONFLICT,
    "SQLITE_CANTOPEN": Meaning.OUTAGE,
    "SQLITE_FULL": Meaning.OUTAGE,
    "SQLITE_IOERR": Meaning.OUTAGE,
    "SQLITE_READONLY": Meaning.OUTAGE,
    "SQLITE_INTERRUPT": Meaning.TOO_SLOW,
}
# SQLite has one code for all that is wrong with a statement, so only the message tells these from the rest.
_SQLITE_SCHEMA_IS_BEHIND = ("no such table", "no such column", "has no column named")


def meaning(error: BaseException) -> Meaning:
    """Judge an error that Django has raised. Whatever is not the database's is permanent."""
    if not isinstance(error, Error):
        return Meaning.PERMANENT
    if state := sqlstate(error):
        return _POSTGRESQL.get(state) or _POSTGRESQL.get(state[:2], Meaning.PERMANENT)
    if code := _sqlite_code(error):
        if code == "SQLITE_ERROR" and any(words in str(error) for words in _SQLITE_SCHEMA_IS_BEHIND):
            return Meaning.TABLES_MISSING
        return _SQLITE.get(code, Meaning.PERMANENT)
    # There is no code if the server never answered: the driver could not connect, or lost its connection.
    return Meaning.OUTAGE if isinstance(error, OperationalError | InterfaceError) else Meaning.PERMANENT


def is_transient(error: BaseException) -> bool:
    """Whether another try may work. A slow statement counts, since it may only have waited for a lock."""
    return meaning(error) in (Meaning.OUTAGE, Meaning.CONFLICT, Meaning.TOO_SLOW)


def is_too_slow(error: BaseException) -> bool:
    return meaning(error) is Meaning.TOO_SLOW


def is_read_only(error: BaseException) -> bool:
    """Whether a write was refused because the database, or this transaction, only reads."""
    return sqlstate(error) == _READ_ONLY or _sqlite_code(error) == "SQLITE_READONLY"


def is_lock_timeout(error: BaseException) -> bool:
    return sqlstate(error) == _LOCK_NOT_AVAILABLE


@contextmanager
def suppress_transient() -> Iterator[None]:
    """For work that will come up again anyway."""
    try:
        yield
    except Error as error:
        if not is_transient(error):
            raise


def sqlstate(error: BaseException) -> str | None:
    """PostgreSQL's code for what Django has raised. psycopg 3 and psycopg2 keep it in the same place."""
    return getattr(getattr(error.__cause__, "diag", None), "sqlstate", None)


def _sqlite_code(error: BaseException) -> str:
    """The name of the primary result code, with which that of an extended one begins, if there is one."""
    return "_".join(getattr(error.__cause__, "sqlite_errorname", "").split("_")[:2])
