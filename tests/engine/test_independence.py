"""What running tasks does not depend on: the broker's answer, and the length of the history."""

import threading
from datetime import timedelta

import pytest
import redis
from django.db import connection
from django.utils import timezone

from tasks_app import scheduler_db
from tasks_app.engine import db, inline
from tasks_app.engine.drain import Drainer
from tasks_app.models import TaskRun
from tests.sample.basics import add, fail
from tests.support.pages import read
from tests.support.waiting import wait_until

pytestmark = pytest.mark.postgres

HISTORY = 60_000
ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE oid = %(table)s::regclass
       OR oid IN (SELECT indexrelid FROM pg_index WHERE indrelid = %(table)s::regclass)
"""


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

    assert threading.current_thread() not in wait_until(lambda: talkers)


def history_read_by(action):
    def so_far():
        return db.query(ROWS_READ, table=TaskRun._meta.db_table)[0][0]

    before = so_far()
    action()
    return so_far() - before


def test_neither_a_worker_nor_a_page_reads_the_whole_history(admin_client):
    run = {"type": "t", "data": "{}", "options": "{}", "status": "succeeded", "final": True}
    now = timezone.now()
    times = [now - timedelta(seconds=age) for age in range(HISTORY, 0, -1)]
    db.insert(TaskRun, {"task_id": [10**9 + number for number in range(HISTORY)], "finished_at": times}, run)
    connection.cursor().execute(f"ANALYZE {TaskRun._meta.db_table}")
    add.enqueue_many([{"a": 1}] * 10)
    fail.enqueue()

    assert history_read_by(TaskRun.objects.count) >= HISTORY
    for page in ("taskrun/", "job/", "job/add/"):
        assert history_read_by(lambda page=page: read(admin_client, page)) < HISTORY / 2, page
    assert history_read_by(lambda: inline.run_due(Drainer("test"))) < 100
    assert TaskRun.objects.count() == HISTORY + 11
