"""`maximum_parallel_instances`, which refuses calls. It counts live rows under a lock of its own."""

from enum import Enum

from django.db import Error, transaction

from tasks_app.engine.database import db, db_errors
from tasks_app.engine.database.dialects import BUCKETS, FUTURE, TASKS
from tasks_app.exceptions import BelfryError, LimitReached

# The worker table by state, since each state has an index of its own.
_WORKER_ROWS = (
    f"{TASKS} WHERE lock_token IS NULL AND NOT parked",
    f"{TASKS} WHERE lock_token IS NOT NULL",
    f"{TASKS} WHERE parked",
)


class Scope(Enum):
    """Which rows count against `maximum_parallel_instances`."""

    LIVE = (*_WORKER_ROWS, f"{FUTURE} WHERE true")
    DUE_OR_RETRYING = (*_WORKER_ROWS, f"{FUTURE} WHERE is_retry")
    FUTURE_ONLY = (f"{FUTURE} WHERE true",)


def admit(task_type: str, name: str | None, limit: int, count: int, scope: Scope) -> None:
    """Raise LimitReached unless `count` more tasks fit. Their places are held until the commit."""
    statements = (*_locking(task_type, name), _counting(name, scope))
    [(present, isolation)] = db.script(statements, type=task_type, name=name, limit=limit)
    if isolation != "read committed":
        raise BelfryError(
            f"maximum_parallel_instances cannot count reliably in a {isolation} transaction. "
            "Enqueue outside it, or use max_running."
        )
    if present + count > limit:
        subject = f"{task_type} named {name!r}" if name else task_type
        raise LimitReached(
            f"{subject} is limited to {limit} at a time, and has {present}: no room for {count} more."
        )


def try_admit(task_type: str, name: str | None, limit: int, scope: Scope) -> bool:
    """Like `admit` for one task, but without waiting for another caller's open transaction."""
    try:
        with transaction.atomic():
            db.script(db.dialect().without_waiting(_locking(task_type, name)))
    except Error as error:
        if not db_errors.is_lock_timeout(error):
            raise
        return False
    return bool(db.query(_counting(name, scope), type=task_type, name=name, limit=limit)[0][0] < limit)


def _locking(task_type: str, name: str | None) -> db.Statements:
    """Lock a type and name until the commit, or two callers could both count one free place and take it.

    The lock is a row that is inserted and deleted at once. Whoever inserts the same key waits for this
    transaction all the same. Unlike an advisory lock it takes no shared memory, so a transaction may have any
    number. Nobody ever sees the row, so it needs no table of its own: that of the rates has a fitting key.
    """
    key = db.digest("admission", task_type, name)
    return (
        f"INSERT INTO {BUCKETS} (limit_key, until, starts) VALUES ({key}, 0, 0)",
        f"DELETE FROM {BUCKETS} WHERE limit_key = {key} AND until = 0",
    )


def _counting(name: str | None, scope: Scope) -> str:
    # One statement, so that a task on its way from one table to the other counts exactly once.
    matching = "type = %(type)s" + (" AND name = %(name)s" if name else "")
    rows = " UNION ALL ".join(f"SELECT 1 FROM {source} AND {matching}" for source in scope.value)
    return f"SELECT count(*), {db.dialect().isolation} FROM ({rows} LIMIT %(limit)s) AS live"
