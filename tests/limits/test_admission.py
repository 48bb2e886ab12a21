"""`maximum_parallel_instances`, which refuses."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import pytest
from django.db import connection, connections, transaction

from tasks_app import LimitReached
from tasks_app.engine.database import db as engine_db
from tasks_app.engine.enqueueing import admission
from tasks_app.engine.tasks import task_locks
from tasks_app.exceptions import BelfryError
from tasks_app.testing import enqueued, run_due
from tests.sample.basics import add, echo, fail


def test_of_32_processes_exactly_two_get_in_every_time(cluster):
    race = cluster.run([sys.executable, Path(__file__).with_name("contenders.py")])

    assert race.returncode == 0, race.stderr
    admitted = json.loads(race.stdout)
    assert [len(ids) for ids in admitted] == [2] * 8
    assert [each.id for each in enqueued() if each.name] == [i for ids in admitted for i in sorted(ids)]


@pytest.mark.django_db
def test_waiting_running_later_and_retrying_tasks_all_count():
    limited = fail.using(maximum_parallel_instances=4)
    limited.using(attempts=2, backoff=3600).enqueue()
    run_due()
    limited.using(run_after=timedelta(hours=1)).enqueue()
    task_locks.lock([limited.enqueue().id], 1, 1, "worker")
    waiting = limited.enqueue()

    with pytest.raises(LimitReached, match="limited to 4"):
        limited.enqueue()

    waiting.cancel()
    assert limited.enqueue().status == "waiting"


@pytest.mark.django_db
def test_a_name_narrows_the_limit_and_no_name_counts_the_whole_type():
    single = add.using(maximum_parallel_instances=1)
    single.using(name="a").enqueue(1)
    single.using(name="b").enqueue(1)
    echo.using(name="a", maximum_parallel_instances=1).enqueue()

    for refused in (single, single.using(name="a")):
        with pytest.raises(LimitReached):
            refused.enqueue(1)

    assert len(enqueued()) == 3


@pytest.mark.django_db
def test_many_are_admitted_all_or_none(monkeypatch):
    monkeypatch.setattr("tasks_app.engine.enqueueing.enqueue.CHUNK_ROWS", 2)
    limited = add.using(maximum_parallel_instances=3)

    with pytest.raises(LimitReached):
        limited.enqueue_many([{"a": 1}] * 4)

    assert enqueued() == []
    assert len(limited.enqueue_many([{"a": 1}] * 3)) == 3


@pytest.mark.postgres
def test_a_transaction_may_hold_places_under_13_000_names(db):
    def locks():
        return engine_db.query("SELECT count(*) FROM pg_locks WHERE pid = pg_backend_pid()")[0][0]

    for number in range(13_000):
        admission.admit(add.type, str(number), 1, 1, admission.Scope.LIVE)
    for number in range(200):
        add.using(name=str(number), maximum_parallel_instances=1).enqueue(1)

    assert locks() < 100


@pytest.mark.postgres
def test_a_schedule_does_not_wait_for_a_caller_that_holds_its_place(transactional_db):
    def fits():
        with closing(connections["default"]), transaction.atomic():
            return admission.try_admit(add.type, None, 2, admission.Scope.LIVE), engine_db.query(
                "SHOW lock_timeout"
            )

    with ThreadPoolExecutor() as elsewhere:
        with transaction.atomic():
            add.using(maximum_parallel_instances=2).enqueue(1)
            assert elsewhere.submit(fits).result(30) == (False, [("0",)])
        assert elsewhere.submit(fits).result(30) == (True, [("0",)])


@pytest.mark.postgres
def test_a_transaction_that_cannot_see_its_rivals_is_refused(transactional_db):
    with transaction.atomic():
        connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")

        with pytest.raises(BelfryError, match="repeatable read"):
            add.using(maximum_parallel_instances=1).enqueue(1)
