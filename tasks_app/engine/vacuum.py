"""Keeping PostgreSQL's hot tables clean. Autovacuum looks once a minute, which is millions of tasks."""

from django.db import connection

from tasks_app.engine import db, hooks
from tasks_app.engine.dialects import ABSORBED, BOOKMARKS, BUCKETS, CLOCKS, FUTURE, MARKS, TASKS

DEAD_ROWS = 50_000
HOT_TABLES = [TASKS, FUTURE, BOOKMARKS, BUCKETS, ABSORBED, CLOCKS, MARKS]
# A vacuum, such as a long one of the history, shows a snapshot too, but keeps no row from being removed.
_OLDEST_SNAPSHOT = """
    SELECT backend_xmin::text FROM pg_stat_activity
    WHERE backend_xmin IS NOT NULL AND coalesce(datname, current_database()) = current_database()
      AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
    ORDER BY age(backend_xmin) DESC LIMIT 1
"""

_last_horizon: dict[str, str] = {}


@hooks.every(2.0)
def vacuum_hot_tables() -> None:
    if connection.vendor != "postgresql":
        return
    littered = db.query(
        f"""
        SELECT name FROM unnest(%(tables)s::text[]) AS name
        WHERE pg_stat_get_dead_tuples(name::regclass)
              > {DEAD_ROWS} + pg_stat_get_live_tuples(name::regclass) / 5
    """,
        tables=HOT_TABLES,
    )
    for (table,) in littered:
        # While the oldest snapshot is the same, a vacuum would read the whole table and remove nothing.
        [(horizon,)] = db.query(_OLDEST_SNAPSHOT)
        if _last_horizon.get(table) == horizon:
            continue
        _last_horizon[table] = horizon
        # Truncating would lock the table; that is left to autovacuum, which gives way.
        db.query(f"VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON, TRUNCATE OFF, PARALLEL 0) {table}")
