"""Errors are judged by their meaning. Each one here comes from a real database."""

import secrets
import signal
import sqlite3

import pytest
from django.db import Error, OperationalError, connection, transaction

from tasks_app.engine.database import chunked, db, db_errors
from tasks_app.engine.database.db_errors import Meaning
from tasks_app.models import WorkerTask
from tests.sample.basics import mark
from tests.support import journal
from tests.support.statements import round_trips

pytestmark = pytest.mark.django_db(transaction=True)

TOO_SLOW = "SET LOCAL statement_timeout = 1", "SELECT pg_sleep(60)"
TOO_LONG_FOR_AN_INDEX = (
    "CREATE TEMPORARY TABLE words (word text PRIMARY KEY)",
    f"INSERT INTO words VALUES ('{secrets.token_hex(3000)}')",
)


def error_of(*statements):
    with pytest.raises(Error) as raised, transaction.atomic():
        db.script(statements)
    return raised.value


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("SELECT 1 FROM tasks_app_later", Meaning.TABLES_MISSING),
        ("SELECT later FROM auth_group", Meaning.TABLES_MISSING),
        ("INSERT INTO auth_group (later) VALUES (1)", Meaning.TABLES_MISSING),
        ("INSERT INTO auth_group (name) VALUES (NULL)", Meaning.PERMANENT),
        ("SELECT no_such_function()", Meaning.PERMANENT),
        ("SELECT FROM WHERE", Meaning.PERMANENT),
    ],
)
def test_both_databases_agree(statement, expected):
    assert db_errors.meaning(error_of(statement)) is expected


@pytest.mark.postgres
@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        (["SELECT pg_terminate_backend(pg_backend_pid())"], Meaning.OUTAGE),
        (["SET TRANSACTION READ ONLY", "DELETE FROM auth_group"], Meaning.OUTAGE),
        (["DO $$ BEGIN RAISE deadlock_detected; END $$"], Meaning.CONFLICT),
        (TOO_SLOW, Meaning.TOO_SLOW),
        (TOO_LONG_FOR_AN_INDEX, Meaning.PERMANENT),
        (["SET LOCAL ROLE pg_read_all_stats", "DELETE FROM auth_group"], Meaning.PERMANENT),
    ],
)
def test_postgresql(statements, expected):
    assert db_errors.meaning(error_of(*statements)) is expected
    db.disconnect()


def test_a_locked_sqlite_file_is_a_conflict(tmp_path):
    first, second = (sqlite3.connect(tmp_path / "locked", timeout=0) for _ in range(2))
    first.execute("BEGIN IMMEDIATE")
    with pytest.raises(sqlite3.OperationalError) as raised:
        second.execute("BEGIN IMMEDIATE")
    first.close()
    second.close()
    wrapped = OperationalError()
    wrapped.__cause__ = raised.value

    assert db_errors.meaning(wrapped) is Meaning.CONFLICT


def test_a_permanent_error_is_not_waited_out():
    too_long = TOO_LONG_FOR_AN_INDEX if connection.vendor == "postgresql" else ["SELECT FROM WHERE"]
    tries = []

    def action():
        tries.append(1)
        assert len(tries) == 1
        db.script(too_long)

    with pytest.raises(OperationalError):
        db.retry_through_outages(action)


@pytest.mark.postgres
def test_a_slow_statement_is_repeated_unless_the_caller_can_shrink_it():
    scripts = iter([TOO_SLOW, ["SELECT 1"], TOO_SLOW])

    assert db.retry_through_outages(lambda: db.script(next(scripts))) == [(1,)]
    with pytest.raises(OperationalError):
        db.retry_through_outages(lambda: db.script(next(scripts)), can_shrink=True)


def test_a_process_that_is_told_to_stop_does_not_wait_for_ever(settings, monkeypatch):
    settings.SCHEDULER_LOCK_TIMEOUT = 10
    pauses = []
    monkeypatch.setattr(db.time, "sleep", pauses.append)
    monkeypatch.setattr(db, "stop_checks", [lambda: len(pauses) > 50])

    def action():
        assert len(pauses) < 100
        raise OperationalError("The server is away.")

    with pytest.raises(OperationalError):
        db.retry_through_outages(action)
    assert sum(pauses[50:]) == 10


@pytest.mark.postgres
def test_a_worker_obeys_sigterm_during_an_outage(cluster):
    worker = cluster.worker(concurrency=1, env={"SCHEDULER_LOCK_TIMEOUT": 2})
    mark.enqueue(gate="go")
    journal.wait_for("start")
    cluster.postgres.stop()
    journal.open_gate("go")
    worker.wait_for_log("The database is not available")

    worker.signal(signal.SIGTERM)

    assert worker.wait() == 0


@pytest.mark.parametrize("count", [0, 6, 7])
def test_rows_are_read_and_deleted_in_pieces(monkeypatch, count):
    monkeypatch.setattr(chunked, "READ_ROWS", 3)
    monkeypatch.setattr(chunked, "DELETED_ROWS", 3)
    ids, other = [each.id for each in mark.enqueue_many([{}] * count)], mark.using(queue="other").enqueue()
    rows = WorkerTask.objects.filter(queue="default")

    with round_trips() as sent:
        assert [*chunked.ids_of(rows)] == ids
    chunked.delete(rows)

    assert (len(sent), WorkerTask.objects.get().id) == (count // 3 + 1, other.id)
