"""No statement reads more than so many rows, so a `statement_timeout` stops nothing for good."""

import pytest
from django.db import connection
from django.db.models.functions import Now

from tasks_app import TaskHandle
from tasks_app.celery.controlling import revocations
from tasks_app.engine import control
from tasks_app.engine.claiming.claim import Claimer, OneTask
from tasks_app.engine.database import chunked, db
from tasks_app.engine.enqueueing import future
from tasks_app.engine.gate import usage, waking
from tasks_app.engine.tasks import task_locks
from tasks_app.models import FutureTask, WorkerTask
from tasks_app.operations.monitoring import counts
from tests.sample.adopted import plus
from tests.sample.basics import echo
from tests.support.statements import round_trips

pytestmark = pytest.mark.usefixtures("transactional_db")


@pytest.fixture(autouse=True)
def small_statements(monkeypatch):
    monkeypatch.setattr(chunked, "READ_ROWS", 3)
    monkeypatch.setattr(usage, "MAX_UNMOVED", 3)


def test_the_metrics_count_a_stretch_at_a_time():
    echo.enqueue_many([{}] * 7)
    [held, running] = echo.using(queue="mail").enqueue_many([{}] * 2)
    WorkerTask.objects.filter(id=held.id).update(parked=True)
    WorkerTask.objects.filter(id=running.id).update(lock_token=1)
    echo.using(run_after=60).enqueue_many([{}] * 4)

    with round_trips() as sent:
        found = counts.tasks_by_queue()

    assert sorted(found) == [
        ("default", "scheduled", 4),
        ("default", "waiting", 7),
        ("mail", "held", 1),
        ("mail", "running", 1),
    ]
    assert sum("COUNT" in statement for statement in sent) == 4 + 2


def test_stamps_are_looked_for_a_stretch_at_a_time():
    calls = [
        plus.s(1, 2).set(stamped_headers=["shop"], shop=shop).apply_async(countdown=countdown)
        for shop in ["north", "south"] * 4
        for countdown in (None, 60)
    ]
    with round_trips() as sent:
        revocations.revoke_by_stamps({"shop": "north"}, terminate=False)

    assert [TaskHandle.of(call).status == "cancelled" for call in calls] == [True, True, False, False] * 4
    assert sum("LIKE" in statement for statement in sent) == 3 + 3


def test_an_ordered_call_waits_until_many_earlier_ones_have_been_moved():
    def claim():
        return Claimer(None).claim("default", task_locks.new_token(), OneTask()).tasks

    in_order = echo.using(ordered=True)
    first = in_order.using(run_after=60).enqueue_many([{}] * 5)[0]
    in_order.enqueue()
    FutureTask.objects.update(execution_time=Now())
    assert claim() == []

    future.move_due()
    waking.wake_all()
    assert [task.id for task in claim()] == [first.id]


@pytest.mark.postgres
def test_an_owner_s_tasks_are_read_in_statements_that_each_meet_the_timeout():
    ids = [each.id for each in echo.enqueue_many([{}] * 60)]
    WorkerTask.objects.update(owner_kind="slow", owner_id=1)

    def slowly(execute, sql, *rest):
        return execute(sql.replace("WHERE (", "WHERE (pg_sleep(0.02 + 0 * id) IS NOT NULL AND "), *rest)

    db.query("SET statement_timeout = 1000")
    try:
        with connection.execute_wrapper(slowly):
            assert control.owned_ids("slow", 1) == ids
    finally:
        connection.close()
