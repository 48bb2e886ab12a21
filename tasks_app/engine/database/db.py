"""The engine's way to the database: plain SQL, short transactions, and patience with outages."""

import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from hashlib import blake2b
from operator import index
from typing import Any, TypeVar

from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.db.models.expressions import RawSQL
from django.db.transaction import atomic

from tasks_app import conf
from tasks_app.core import django_internals
from tasks_app.engine.database import db_errors
from tasks_app.engine.database.dialects import Dialect, dialect_of
from tasks_app.engine.database.drivers import Row as Row
from tasks_app.engine.database.prepared import Preparable as Preparable

T = TypeVar("T")
Statements = tuple[str, ...]

MIN_IDS_FOR_RANGE = 16

logger = logging.getLogger("belfry")
# Each tells whether this process has been told to stop. Whoever defers SIGTERM adds one meanwhile.
stop_checks: list[Callable[[], bool]] = []


@cache
def dialect() -> Dialect:
    return dialect_of(connections[DEFAULT_DB_ALIAS])


def query(statement: str, /, **parameters: Any) -> list[Row]:
    """Run a statement on the caller's connection, inside its transaction if it has one."""
    return script((statement,), **parameters)


def script(statements: Sequence[str], /, **parameters: Any) -> list[Row]:
    """Like `query`, for statements in order. Return all the rows that they give."""
    return script_on(connections[DEFAULT_DB_ALIAS], statements, parameters)


def script_on(connection: Any, statements: Sequence[str], parameters: Mapping[str, object]) -> list[Row]:
    connection.close_if_health_check_failed()
    if connection.connection is None:
        connection.ensure_connection()
    connection.validate_no_broken_transaction()
    # The driver's own cursor: with DEBUG on, Django's would keep every statement in memory.
    try:
        with django_internals.driver_call(connection):
            return dialect().run(connection, statements, parameters)
    except Error:
        # PostgreSQL has given up the transaction, and would answer a COMMIT with a quiet rollback. If the
        # caller catches this error, Django must not go on to run `on_commit` callbacks as after a commit.
        if connection.in_atomic_block and connection.vendor == "postgresql":
            connection.set_rollback(True)
        raise


def probe(*statements: str, **parameters: Any) -> list[Row]:
    """Like `script`, for statements that want only the head of an index, as `ORDER BY ... LIMIT 1`.

    Where the statistics take a table for empty, `min()` or a join would read all of it.
    """
    return script(dialect().in_index_order(*statements), **parameters)


def now() -> datetime:
    return to_datetime(query(f"SELECT {dialect().now}")[0][0])


def to_datetime(value: datetime | str) -> datetime:
    """Return a time from a raw row as an aware datetime. SQLite gives UTC, as text or without a zone."""
    moment = datetime.fromisoformat(value) if isinstance(value, str) else value
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


@contextmanager
def transaction(*, on_indexes: bool = False) -> Iterator[None]:
    """A short transaction of the engine's own, or a savepoint in the caller's."""
    outermost = not in_transaction()
    with atomic():
        if outermost:
            guard_transaction(on_indexes=on_indexes)
        yield


def guard_transaction(*, on_indexes: bool = False) -> None:
    script(guard(on_indexes=on_indexes))


def guard(*, on_indexes: bool = False) -> Statements:
    """The statements with which every transaction of the engine's own begins."""
    return dialect().guard(int(conf.LOCK_TIMEOUT.value * 1000), on_indexes)


def take_write_lock() -> None:
    """Begin a caller's read-then-write on SQLite, where `select_for_update` does nothing."""
    if connections[DEFAULT_DB_ALIAS].vendor == "sqlite":
        guard_transaction()


def lock_named(name: str) -> None:
    """Wait for a lock that is held until the commit."""
    query(dialect().lock_named, key=digest("named", name))


def wait_until_gone(statement: str, seconds: float, /, **parameters: Any) -> bool:
    """Return whether all the rows that the query finds now have left its answer within that time."""
    deadline = time.monotonic() + seconds
    remaining = set(query(statement, **parameters))
    while remaining and time.monotonic() < deadline:
        time.sleep(0.02)
        remaining &= set(query(statement, **parameters))
    return not remaining


def digest(*parts: object) -> int:
    """A number that fits a bigint, and stands for these parts in every process."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


def in_transaction() -> bool:
    return connections[DEFAULT_DB_ALIAS].in_atomic_block


def among(ids: Collection[int]) -> str:
    """What follows a column in SQL to test that it is one of the ids."""
    ordered = sorted({*map(index, ids)})
    # Tasks that were enqueued together are consecutive, and one sweep of an index beats a probe for each.
    if len(ordered) > MIN_IDS_FOR_RANGE and ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"BETWEEN {ordered[0]} AND {ordered[-1]}"
    return dialect().among(ordered)


def id_list(numbers: Sequence[int]) -> RawSQL:
    """Ids for the ORM's `__in`, which would spend a parameter and some microseconds on each."""
    return RawSQL(",".join([f"{number:d}" for number in numbers]) or "SELECT 0 WHERE false", ())


def disconnect() -> None:
    """Drop this thread's connection with whatever was left open on it. The next query reconnects."""
    django_internals.force_close(connections[DEFAULT_DB_ALIAS])


def process_is_stopping() -> bool:
    return any(is_stopping() for is_stopping in stop_checks)


def retry_once(action: Callable[[], T]) -> T:
    """Repeat an action once if it fails, since its connection may only have gone stale while it was idle.

    This is for callers who must not wait, or who will come back anyway. Others `retry_through_outages`.
    """
    if in_transaction():
        return action()  # The caller's transaction would not survive a new connection.
    try:
        return action()
    except Error as error:
        if not db_errors.is_transient(error):
            raise
        disconnect()
        return action()


def retry_through_outages(action: Callable[[], T], *, can_shrink: bool = False) -> T:
    """Repeat an action until the database takes it, for as long as its errors are transient.

    A statement that was too slow is left to a caller who `can_shrink` it. A process that has been told
    to stop gives up after a lock timeout, since other workers may take over its tasks from then on.
    """
    if in_transaction():
        return action()  # The caller's transaction would not survive a new connection.
    pause, seconds_since_stop = 0.05, 0.0
    while True:
        try:
            return action()
        except Error as error:
            if not db_errors.is_transient(error) or seconds_since_stop >= conf.LOCK_TIMEOUT.value:
                raise
            if can_shrink and db_errors.is_too_slow(error):
                raise
            logger.warning("The database is not available; trying again in %.1f s: %s", pause, error)
            disconnect()
            time.sleep(pause)
            seconds_since_stop += pause * process_is_stopping()
            pause = min(pause * 2, 2.0)


clock_offset = 0.0  # Added to time.monotonic(), this gives the database's clock.


def sync_clock() -> None:
    global clock_offset
    clock_offset = now().timestamp() - time.monotonic()


def estimated_now() -> datetime:
    return datetime.fromtimestamp(time.monotonic() + clock_offset, UTC)


class Pipeline:
    """Statements whose results nobody needs wait here, and travel with the next that is sent.

    A new one has no transaction of its own, so its statements join the caller's.
    """

    def __init__(self) -> None:
        self._deferred: list[str] = []
        self._has_begun = False

    def begin(self) -> None:
        self._has_begun = True
        self.defer(dialect().begin, *guard(on_indexes=True))

    def defer(self, *statements: str) -> None:
        self._deferred += statements

    def commit(self) -> None:
        """Have what was deferred committed, before any statement that follows."""
        if self._has_begun:
            self._has_begun = False
            self.defer("COMMIT")

    def followed_by(self, *statements: str) -> Statements:
        """Return what was deferred and then these statements, which the caller must send."""
        deferred, self._deferred = self._deferred, []
        return (*deferred, *statements)

    def send(self, *statements: str, **parameters: object) -> list[Row]:
        """Like `script`, after what was deferred."""
        together = self.followed_by(*statements)
        return script(together, **parameters) if together else []


@contextmanager
def pipelined_transaction() -> Iterator[Pipeline]:
    """Like `db.transaction(on_indexes=True)`. Inside a transaction of the caller's, it begins none."""
    pipeline = Pipeline()
    if in_transaction():
        yield pipeline
        pipeline.send()
        return
    pipeline.begin()
    try:
        yield pipeline
        pipeline.commit()
        pipeline.send()
    except BaseException:
        disconnect()  # Django does not know of the transaction, and would not roll it back.
        raise
