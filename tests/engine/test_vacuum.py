"""Upkeep's vacuum of the hot tables."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tasks_app.engine import vacuum
from tasks_app.models import WorkerTask
from tests.sample.basics import echo
from tests.support.waiting import wait_until

VACUUMS = f"SELECT pg_stat_get_vacuum_count('{WorkerTask._meta.db_table}'::regclass)"


@pytest.fixture
def slow_vacuum_of_another_table(transactional_db, backend):
    postgres = backend.postgres
    postgres.execute(
        "CREATE TABLE history WITH (autovacuum_enabled = off) AS SELECT generate_series(1, 300000) AS id"
    )
    with postgres.session() as cursor, ThreadPoolExecutor(1) as thread:
        cursor.execute("SET vacuum_cost_delay = 100; SET vacuum_cost_limit = 1")
        thread.submit(cursor.execute, "VACUUM history")
        running = "FROM pg_stat_progress_vacuum WHERE relid = 'history'::regclass"
        wait_until(lambda: postgres.execute(f"SELECT pid {running}"))
        yield
        postgres.execute(f"SELECT pg_cancel_backend(pid) {running}")
    postgres.execute("DROP TABLE history")


@pytest.mark.postgres
def test_it_goes_on_while_another_table_is_vacuumed(slow_vacuum_of_another_table, backend, monkeypatch):
    monkeypatch.setattr(vacuum, "DEAD_ROWS", -(10**9))
    [(before,)] = backend.postgres.execute(VACUUMS)

    def has_vacuumed_thrice():
        echo.enqueue()
        vacuum.vacuum_hot_tables()
        return backend.postgres.execute(VACUUMS)[0][0] >= before + 3

    assert wait_until(has_vacuumed_thrice)
