"""Keeping PostgreSQL's hot tables clean. Autovacuum looks once a minute, which is millions of tasks."""

import logging
import time

from django.db import Error, connection

from tasks_app.engine import duties
from tasks_app.engine.database import db, db_errors, privileges
from tasks_app.engine.database.dialects import ABSORBED, BOOKMARKS, BUCKETS, CLOCKS, FUTURE, MARKS, TASKS

# A vacuum reads every page of the indexes, which stay as large as the longest backlog has made them. So it
# waits for more dead rows the larger they are. With small ones it comes early, and a quiet queue reuses a few
# pages.
FEWEST_DEAD_ROWS = 400
DEAD_ROWS_PER_INDEX_PAGE = 2
DEAD_ROWS = 50_000  # The most that it waits for, beside a fifth of the live rows.
PAUSE_AFTER_TIMEOUT_SECONDS = 120
HOT_TABLES = [TASKS, FUTURE, BOOKMARKS, BUCKETS, ABSORBED, CLOCKS, MARKS]
# What keeps dead rows from being removed: the oldest snapshot here, or on a replica that has a slot.
# A vacuum, such as a long one of the history, shows a snapshot too, but keeps no row.
_HORIZON = """
    SELECT oldest::text FROM (
        SELECT backend_xmin FROM pg_stat_activity
        WHERE coalesce(datname, current_database()) = current_database()
          AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
        UNION ALL
        SELECT xmin FROM pg_replication_slots
    ) AS held(oldest)
    WHERE oldest IS NOT NULL ORDER BY age(oldest) DESC LIMIT 1
"""

_last_horizon: dict[str, str] = {}
_paused_until: dict[str, float] = {}

logger = logging.getLogger("belfry")


@duties.every(2.0)
def vacuum_hot_tables() -> None:
    vacuum_littered(HOT_TABLES)


def vacuum_littered(tables: list[str]) -> None:
    if connection.vendor != "postgresql":
        return
    littered = db.query(
        f"""
        SELECT name FROM unnest(%(tables)s::text[]) AS name
        WHERE pg_stat_get_dead_tuples(name::regclass) > pg_stat_get_live_tuples(name::regclass) / 5 + (
            SELECT least({DEAD_ROWS}, {FEWEST_DEAD_ROWS} + {DEAD_ROWS_PER_INDEX_PAGE} * sum(relpages))
            FROM pg_index JOIN pg_class ON oid = indexrelid WHERE indrelid = name::regclass
        )
    """,
        tables=tables,
    )
    if not (littered and privileges.may_vacuum()):
        return
    for (table,) in littered:
        # While the horizon is the same, a vacuum would read the whole table and remove nothing.
        [(horizon,)] = db.query(_HORIZON)
        if _last_horizon.get(table) == horizon or time.monotonic() < _paused_until.get(table, 0):
            continue
        _last_horizon[table] = horizon
        try:
            # Truncating would lock the table; that is left to autovacuum, which gives way.
            db.query(f"VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON, TRUNCATE OFF, PARALLEL 0) {table}")
        except Error as error:
            if not db_errors.is_too_slow(error):
                raise
            # A vacuum cannot be made smaller. Autovacuum has no timeout, but must find the table free.
            logger.warning("The vacuum of %s is left to autovacuum for now: %s", table, error)
            _paused_until[table] = time.monotonic() + PAUSE_AFTER_TIMEOUT_SECONDS


def obstacles() -> list[str]:
    """Describe what keeps this role from vacuuming. Belfry works all the same, but slows down under load."""
    if connection.vendor != "postgresql" or privileges.may_vacuum():
        return []
    return [
        f"The database role cannot vacuum {TASKS}, so a busy queue slows down until autovacuum comes. "
        "Give workers a role that owns Belfry's tables or, from PostgreSQL 17 on, has MAINTAIN on them."
    ]
