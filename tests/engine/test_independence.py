"""What running tasks does not depend on: the broker's answer, and the length of the history or a backlog."""

import threading
from datetime import timedelta
from functools import partial

import pytest
import redis
from django.db import connection, transaction
from django.utils import timezone

from tasks_app import scheduler_db
from tasks_app.engine import queues
from tasks_app.engine.database import bulk, db
from tasks_app.engine.gate import waking
from tasks_app.engine.publisher import publisher
from tasks_app.engine.tasks import keys
from tasks_app.models import FutureTask, TaskRun, Worker, WorkerTask
from tasks_app.worker import inline
from tasks_app.worker.board import Board
from tasks_app.worker.upkeep import Upkeep
from tests.sample.basics import add, echo, fail
from tests.support.pages import read
from tests.support.waiting import wait_while

pytestmark = pytest.mark.postgres

HISTORY = 60_000
BACKLOG = 5_000
ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE oid = %(table)s::regclass
       OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = %(table)s::regclass)
"""
OTHER_SNAPSHOTS = (
    "SELECT query FROM pg_stat_activity WHERE backend_xmin IS NOT NULL AND pid <> pg_backend_pid()"
)


def test_whoever_enqueues_never_talks_to_the_broker(cluster, monkeypatch):
    talkers = set()
    send = redis.connection.AbstractConnection.send_packed_command

    def spy(*args, **kwargs):
        talkers.add(threading.current_thread())
        return send(*args, **kwargs)

    monkeypatch.setattr(redis.connection.AbstractConnection, "send_packed_command", spy)

    add.enqueue(1)
    add.enqueue_many([{"a": 1}] * 2)
    assert scheduler_db.task_add(add.type, data={"a": 1})

    publisher.flush()
    assert not talkers
    assert cluster.redis.client().ping()
    assert talkers


def rows_read_by(action, table=TaskRun._meta.db_table):
    def so_far():
        return db.query(ROWS_READ, table=table)[0][0]

    before = so_far()
    action()
    return so_far() - before


def test_neither_a_worker_nor_a_page_reads_the_whole_history(admin_client):
    run = {"type": "t", "data": "{}", "options": "{}", "status": "succeeded", "final": True}
    now = timezone.now()
    times = [now - timedelta(seconds=age) for age in range(HISTORY, 0, -1)]
    bulk.insert(
        TaskRun, {"task_id": [10**9 + number for number in range(HISTORY)], "finished_at": times}, run
    )
    connection.cursor().execute(f"ANALYZE {TaskRun._meta.db_table}")
    add.enqueue_many([{"a": 1}] * 10)
    fail.enqueue()

    assert rows_read_by(TaskRun.objects.count) >= HISTORY
    for page in ("taskrun/", "job/", "job/add/"):
        assert rows_read_by(lambda page=page: read(admin_client, page)) < HISTORY / 2, page
    assert rows_read_by(lambda: inline.run_due()) < 100
    assert TaskRun.objects.count() == HISTORY + 11


def test_a_backlog_in_tables_that_were_vacuumed_while_empty_is_not_read_whole(transactional_db):
    hot = [model._meta.db_table for model in (WorkerTask, FutureTask)]

    def fill():
        add.enqueue_many([{"a": 1}] * BACKLOG)
        add.using(run_after=timedelta(days=1)).enqueue_many([{"a": 1}] * BACKLOG)

    def hot_rows_read_by(action):
        with transaction.atomic():
            return sum(rows_read_by(action, table) for table in hot)

    fill()
    for table in hot:
        db.query(f"DELETE FROM {table}")
        wait_while(lambda: db.query(OTHER_SNAPSHOTS))  # Such as autovacuum's, which would keep the rows.
        db.query(f"VACUUM (INDEX_CLEANUP ON, TRUNCATE OFF) {table}")  # The planner now expects no rows.
    fill()
    echo.using(queue="limited", max_running=1).enqueue_many([{}] * 4)
    limited = WorkerTask.objects.filter(queue="limited")
    key = keys.running_key(echo.type, None)
    limited.update(parked=True, limit_key=key)

    for action in (
        Upkeep(Worker(), Board("test", 1))._survey,
        queues.with_ready_tasks,
        lambda: waking.Waker().wake_due(*db.probe(f"SELECT {waking.Waker.survey()}")[0]),
        partial(waking.wake, {key: 2}),
    ):
        assert hot_rows_read_by(action) < 100, action
    assert not limited.filter(parked=True).exists()
