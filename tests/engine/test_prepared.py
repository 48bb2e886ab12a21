"""Statements that recur are prepared, and nothing is lost when somebody drops them."""

from contextlib import nullcontext

import pytest
from django.contrib.auth.models import Group
from django.db import connection, transaction

from tasks_app.engine.claiming.claim import Claimer, OneTask
from tasks_app.engine.database import db, prepared
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.tasks import task_locks
from tasks_app.models import TaskRun, WorkerTask
from tasks_app.worker.inline import run_due
from tests.sample.basics import add, create_group
from tests.support import journal

pytestmark = [pytest.mark.postgres, pytest.mark.usefixtures("transactional_db")]

OFTEN = prepared.USES_BEFORE_PREPARING + 1


@pytest.fixture(autouse=True)
def new_session(monkeypatch):
    monkeypatch.setattr(prepared, "_distrusted", set())
    connection.close()


def drop_prepared(about):
    assert any(
        about in statement for (statement,) in db.query("SELECT statement FROM pg_prepared_statements")
    )
    db.query("DEALLOCATE ALL")


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_task_is_stored_once(in_transaction):
    for number in range(OFTEN):
        add.using(name="it's 100%").enqueue(number)
    drop_prepared("INSERT INTO")
    with transaction.atomic() if in_transaction else nullcontext():
        add.using(name="it's 100%").enqueue(OFTEN)

    stored = [(task.data["a"], task.name) for task in WorkerTask.objects.order_by("id")]
    assert stored == [(number, "it's 100%") for number in range(OFTEN + 1)]


def test_an_atomic_task_runs_once():
    for number in range(OFTEN):
        create_group.enqueue(number)
        run_due()
    drop_prepared("DELETE FROM")
    create_group.enqueue(OFTEN)
    run_due()

    assert [run.status for run in TaskRun.objects.all()] == ["succeeded"] * (OFTEN + 1)
    assert len(journal.entries("created")) == Group.objects.count() == OFTEN + 1


def test_a_claim_goes_on_with_a_new_session():
    claimer = Claimer("worker")
    ids = [add.enqueue(number).id for number in range(OFTEN + 1)]

    def claim():
        return db.retry_once(lambda: claimer.claim("default", task_locks.new_token(), OneTask())).tasks[0].id

    with engine_connection_as_default():
        taken = [claim() for _ in range(OFTEN)]
        drop_prepared("SKIP LOCKED")
        assert [*taken, claim()] == ids


def test_a_session_keeps_only_the_statements_that_it_used_last(monkeypatch):
    monkeypatch.setattr(prepared, "MAX_PREPARED", 2)

    for number in 1, 2, 1, 3:
        assert {db.query(db.Preparable(f"SELECT {number}"))[0] for _ in range(OFTEN)} == {(number,)}

    kept = db.query("SELECT right(statement, 1) FROM pg_prepared_statements")
    assert sorted(kept) == [("1",), ("3",)]
