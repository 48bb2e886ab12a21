from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from django.db import connection

from tasks_app.migrations._shared import altering
from tests.support.waiting import wait_until

LOCKS = "SELECT relation::regclass::text FROM pg_locks WHERE mode = 'AccessExclusiveLock' AND granted = %s"


@pytest.mark.postgres
def test_a_migration_holds_no_table_while_it_waits_for_another(cluster):
    [begin, _] = altering(["workertask", "job"], [])

    def migrate():
        with closing(connection), connection.schema_editor() as editor:
            begin.code(None, editor)
            return cluster.postgres.execute(LOCKS, [True])

    with ThreadPoolExecutor() as pool, cluster.postgres.session() as process:
        process.execute("BEGIN; LOCK TABLE tasks_app_job IN ROW EXCLUSIVE MODE")
        held = pool.submit(migrate)
        wait_until(lambda: ("tasks_app_job",) in cluster.postgres.execute(LOCKS, [False]))

        process.execute("LOCK TABLE tasks_app_workertask IN ROW EXCLUSIVE MODE NOWAIT; COMMIT")

        assert {("tasks_app_workertask",), ("tasks_app_job",)} <= {*held.result()}
