"""A script means the same on psycopg 3 and on psycopg2. CI runs this with each."""

import pytest
from django.contrib.auth.models import Group
from django.db import DataError, IntegrityError, connection, transaction

from tasks_app.engine.database import db, db_errors
from tasks_app.engine.database.drivers import BestEffort

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]

INSERT = "INSERT INTO auth_group (name) VALUES ('a')"


def test_the_rows_of_every_statement_come_back_in_order():
    statements = "SELECT %(one)s", f"{INSERT}\nRETURNING name", "DELETE FROM auth_group", "SELECT '100%%'"
    assert db.script(statements, one=1) == [(1,), ("a",), ("100%",)]
    assert db.query("SELECT '100%%'") == [("100%",)]
    assert db.script(()) == []


def test_a_script_is_one_transaction():
    assert db.script(("SET LOCAL jit = off", "SELECT 1", "SHOW jit")) == [(1,), ("off",)]
    with pytest.raises(DataError) as raised:
        db.script((f"{INSERT} RETURNING id", "SELECT 1 / 0"))

    assert db_errors.sqlstate(raised.value) == "22012"
    assert db.dialect().transaction_is_open(connection.connection) is False
    assert not Group.objects.exists()


def test_a_script_does_not_commit_the_transaction_that_it_is_in():
    with transaction.atomic():
        db.script((f"{INSERT} RETURNING id", "SELECT 1"))
        transaction.set_rollback(True)
    db.script(("BEGIN", f"{INSERT} RETURNING id", "SELECT 1"))
    db.script(("SELECT 1", "SELECT 2"))
    db.query("ROLLBACK")
    assert not Group.objects.exists()


def test_a_closed_connection_is_seen_without_a_round_trip():
    connection.ensure_connection()
    connection.connection.close()
    assert db.dialect().transaction_is_open(connection.connection) is None
    db.disconnect()


def test_a_best_effort_follows_the_commit_and_its_failure_undoes_nothing():
    def store(name, then):
        insert = "INSERT INTO auth_group (name) VALUES (%(name)s) RETURNING name"
        return db.script((insert, BestEffort(then)), name=name)

    assert store("kept", "SELECT 1 / 0") == [("kept",)]
    with pytest.raises(IntegrityError):
        store("kept", "DELETE FROM auth_group")
    assert db.query("SELECT name FROM auth_group") == [("kept",)]

    store("removed", "DELETE FROM auth_group")
    assert not db.query("SELECT name FROM auth_group")


def test_a_best_effort_does_not_commit_a_transaction_that_the_caller_began_in_sql():
    db.query("BEGIN")
    db.script((INSERT, BestEffort("NOTIFY anybody")))
    db.query("ROLLBACK")

    assert not Group.objects.exists()
