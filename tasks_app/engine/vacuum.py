"""Keeping PostgreSQL's hot tables clean. Autovacuum looks once a minute, which is millions of tasks."""

from django.db import connection

from tasks_app.engine import db, hooks
from tasks_app.engine.dialects import ABSORBED, BOOKMARKS, BUCKETS, CLOCKS, FUTURE, MARKS, TASKS

DEAD_ROWS = 50_000
HOT_TABLES = [TASKS, FUTURE, BOOKMARKS, BUCKETS, ABSORBED, CLOCKS, MARKS]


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
        # Truncating would lock the table; that is left to autovacuum, which gives way.
        db.query(f"VACUUM (SKIP_LOCKED, INDEX_CLEANUP ON, TRUNCATE OFF, PARALLEL 0) {table}")
