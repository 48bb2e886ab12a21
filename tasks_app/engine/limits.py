"""Limits on the tasks of one type and name. They count live rows under a lock, so nothing can drift.

Admission (`maximum_parallel_instances`) and running (`max_running`) have separate locks. Callers take
only the first kind, so their open transactions stall no worker.
"""

from collections import Counter
from collections.abc import Collection
from enum import Enum
from hashlib import blake2b

from tasks_app.engine import db, wakeups
from tasks_app.engine.dialects import FUTURE, TASKS
from tasks_app.exceptions import BelfryError, LimitReached
from tasks_app.models import WorkerTask

# PostgreSQL keeps all locks in one small table, so a transaction must not take thousands.
MAX_KEYS_AT_ONCE = 128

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


def _key(*parts: str | None) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest(), signed=True)


def running_key(task_type: str, name: str | None) -> int:
    return _key("running", task_type, name)


def admit(task_type: str, name: str | None, limit: int, count: int, scope: Scope) -> None:
    """Raise LimitReached unless `count` more tasks fit. Their places are held until the commit."""
    for _, isolation, _ in _lock([_key("admission", task_type, name)]):
        if isolation != "read committed":
            raise BelfryError(
                f"maximum_parallel_instances cannot count reliably in a {isolation} transaction. "
                "Enqueue outside it, or use max_running."
            )
    if (present := _count(task_type, name, limit, scope)) + count > limit:
        subject = f"{task_type} named {name!r}" if name else task_type
        raise LimitReached(
            f"{subject} is limited to {limit} at a time, and has {present}: no room for {count} more."
        )


def try_admit(task_type: str, name: str | None, limit: int, scope: Scope) -> bool:
    """Like `admit` for one task, but without waiting for another caller's open transaction."""
    return (
        bool(try_lock([_key("admission", task_type, name)])) and _count(task_type, name, limit, scope) < limit
    )


def _count(task_type: str, name: str | None, limit: int, scope: Scope) -> int:
    # One statement, so that a task on its way from one table to the other counts exactly once.
    matching = "type = %(type)s" + (" AND name = %(name)s" if name else "")
    rows = " UNION ALL ".join(f"SELECT 1 FROM {source} AND {matching}" for source in scope.value)
    statement = f"SELECT count(*) FROM ({rows} LIMIT %(limit)s) AS live"
    return int(db.query(statement, type=task_type, name=name, limit=limit)[0][0])


def _lock(keys: Collection[int]) -> list[db.Row]:
    return db.query(db.dialect().lock_keys, keys=db.dialect().number_list(sorted(keys)))


def lock_named(name: str) -> None:
    """Wait for a lock that is held until the commit."""
    _lock([_key("named", name)])


def try_lock(keys: Collection[int]) -> set[int]:
    """Take those of the locks that are free, until the commit."""
    return {row[0] for row in db.query(db.dialect().try_lock_keys, keys=db.dialect().number_list([*keys]))}


def count_running() -> Counter[tuple[str, str | None]]:
    """Count the locked tasks by type and name. Under no name stand all of the type."""
    running: Counter[tuple[str, str | None]] = Counter()
    statement = f"SELECT type, name, count(*) FROM {TASKS} WHERE lock_token IS NOT NULL GROUP BY type, name"
    for task_type, name, count in db.query(statement):
        running[task_type, None] += count
        if name is not None:
            running[task_type, name] += count
    return running


def has_room(task: WorkerTask) -> bool:
    """Whether a task may be locked by hand. As in a claim, whoever is counting now has the first say."""
    if task.limit_key is None or task.max_running is None:
        return True
    return bool(try_lock([task.limit_key])) and count_running()[task.type, task.name] < task.max_running


def park(ids: list[int]) -> None:
    """Move tasks out of the ready index. The caller holds their limits' locks."""
    db.query(f"UPDATE {TASKS} SET parked = true WHERE id {db.among(ids)}")


def free_places(keys: Collection[int]) -> None:
    """Let the next parked task of each limit compete for the place that a task has just left."""
    _lock(keys)
    _promote(keys)


def promote_where_there_is_room() -> None:
    """Find the places that were freed without `free_places`, as by a cancel or by a task with no limit."""
    first_parked = (
        f"SELECT id FROM {TASKS} WHERE parked {{}} ORDER BY limit_key, queue, priority DESC, id LIMIT 1"
    )
    firsts = db.probe(f"""
        WITH RECURSIVE heads(id) AS (
            SELECT ({first_parked.format("")})
            UNION ALL
            SELECT ({first_parked.format(f"AND limit_key > {_of_head('limit_key')}")})
            FROM heads WHERE id IS NOT NULL
        )
        SELECT id FROM heads WHERE id IS NOT NULL
    """)
    among = db.among([row[0] for row in firsts])
    heads = db.query(f"SELECT limit_key, type, name, max_running FROM {TASKS} WHERE id {among}")
    running = count_running()
    keys = [key for key, task_type, name, limit in heads if running[task_type, name] < limit]
    # No lock is needed: a claim counts again, and parks the task again if it must.
    _promote(keys)


def _promote(keys: Collection[int]) -> None:
    """Make the first parked task of each limit ready, in each queue that has one."""
    sql = db.dialect()
    first_parked = f"SELECT id FROM {TASKS} WHERE parked AND {{}} ORDER BY queue, priority DESC, id LIMIT 1"
    first_parked += f" {sql.skip_locked}"
    in_next_queue = f"limit_key = {_of_head('limit_key')} AND queue > {_of_head('queue')}"
    find_heads = f"""
        WITH RECURSIVE heads(id) AS (
            SELECT ({first_parked.format("limit_key = keys.value")})
            FROM {sql.numbers("keys")}
            UNION ALL
            SELECT ({first_parked.format(in_next_queue)}) FROM heads WHERE id IS NOT NULL
        )
        SELECT id FROM heads WHERE id IS NOT NULL
    """
    if heads := db.probe(find_heads, keys=sql.number_list([*keys])):
        among = db.among([row[0] for row in heads])
        for (queue,) in set(db.query(f"UPDATE {TASKS} SET parked = false WHERE id {among} RETURNING queue")):
            wakeups.ring(queue)


def _of_head(column: str) -> str:
    """A column of the row last found, by a lookup that cannot be planned as a join with the whole table."""
    return f"(SELECT {column} FROM {TASKS} WHERE id = heads.id)"
