"""Upkeep's vacuum of the hot tables."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tasks_app.engine.database import vacuum
from tasks_app.models import TaskRun, WorkerTask
from tests.sample.basics import echo
from tests.support.programs import require
from tests.support.servers import Postgres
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


@pytest.fixture
def slot_of_a_stopped_replica(transactional_db, backend):
    postgres = backend.postgres
    with Replica(postgres, slot="replica"):
        wait_until(lambda: postgres.execute("SELECT 1 FROM pg_replication_slots WHERE xmin IS NOT NULL"))
    wait_until(lambda: postgres.execute("SELECT 1 FROM pg_replication_slots WHERE NOT active"))
    yield
    postgres.execute("SELECT pg_drop_replication_slot('replica')")


class Replica(Postgres):
    ready_message = "ready to accept read-only connections"

    def __init__(self, primary, slot):
        super().__init__(durable=False, settings={"hot_standby_feedback": "on"})
        self._copying = [f"--dbname={primary.url}", f"--slot={slot}", "--create-slot", "--checkpoint=fast"]

    def _prepare(self):
        if self._options():
            shutil.chown(self.folder, **self._options())
        program = Path(require("initdb")).resolve().with_name("pg_basebackup")
        command = [program, *self._copying, "--write-recovery-conf", "--no-sync", "--pgdata=data"]
        subprocess.run(command, cwd=self.folder, check=True, **self._options())


@pytest.mark.postgres
def test_it_waits_while_a_replicas_slot_keeps_the_rows(slot_of_a_stopped_replica, backend, monkeypatch):
    monkeypatch.setattr(vacuum, "DEAD_ROWS", -(10**9))
    counts = set()
    for _ in range(3):
        echo.enqueue()
        vacuum.vacuum_hot_tables()
        counts.update(backend.postgres.execute(VACUUMS))

    assert len(counts) == 1


@pytest.mark.postgres
def test_a_quiet_queue_is_vacuumed_long_before_a_busy_one_would_be(cluster, backend):
    table = WorkerTask._meta.db_table
    backend.postgres.execute(f"VACUUM FULL {table}")  # Earlier tests may have left large indexes.
    cluster.worker(1)
    [(before,)] = backend.postgres.execute(VACUUMS)

    def has_vacuumed():
        echo.enqueue_many([{}] * 20)[-1].wait(60)
        return backend.postgres.execute(VACUUMS)[0][0] > before

    wait_until(has_vacuumed)
    assert TaskRun.objects.count() < vacuum.DEAD_ROWS / 4  # Each task leaves two dead rows.
