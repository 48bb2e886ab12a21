import resource
from threading import Event

import pytest
from django.contrib.auth.models import Group
from django.db import connection

from tasks_app import jobs
from tasks_app.engine.database import drivers
from tasks_app.exceptions import InvalidInput
from tasks_app.worker.hosts import RSS_BYTES

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"


def insert(name):
    return f"INSERT INTO auth_group (name) VALUES ('{name}');"


def groups():
    return set(Group.objects.values_list("name", flat=True))


def test_statements_run_as_they_are_written(run_step):
    run = run_step(jobs.SQL(insert("100%s; ?") + insert("b") + "SELECT * FROM auth_group -- done"))
    assert run.status == "succeeded"
    assert groups() == {"100%s; ?", "b"}
    expected = {"sqlite": "Rows changed: 2\n", "postgresql": "INSERT 0 1\nINSERT 0 1\nSELECT 2\n"}
    if connection.Database.__name__ == "psycopg2":
        expected["postgresql"] = "SELECT 2\n"
    assert run.output == expected[connection.vendor]


def test_an_error_rolls_everything_back(run_step):
    run = run_step(jobs.SQL(insert("a") + "SELECT * FROM nowhere"))
    assert run.status == "failed"
    assert "nowhere" in run.error
    assert groups() == set()


def test_the_timeout_stops_a_statement_and_rolls_back(run_step):
    run = run_step(jobs.SQL(insert("a") + ENDLESS, statement_timeout=0.1))
    assert "statement timeout" in run.error
    assert groups() == set()


def test_without_a_transaction_vacuum_works_and_the_timeout_holds(run_step):
    vacuum = "VACUUM" if connection.vendor == "sqlite" else "VACUUM auth_group"
    assert run_step(jobs.SQL(vacuum)).status == "failed"
    assert run_step(jobs.SQL(vacuum, transaction=False)).status == "succeeded"
    assert "cancel" in run_step(jobs.SQL(ENDLESS, transaction=False, statement_timeout=0.1)).error


@pytest.mark.postgres
def test_a_timeout_that_comes_before_the_statement_still_stops_it(run_step, monkeypatch):
    driver, was_sent = type(drivers.of(connection)), Event()
    cancel, run_text = driver.cancel, driver.run_text
    monkeypatch.setattr(driver, "cancel", lambda *given: (cancel(*given), was_sent.set()))
    monkeypatch.setattr(driver, "run_text", lambda *given: was_sent.wait(60) and run_text(*given))
    assert "cancel" in run_step(jobs.SQL(ENDLESS, transaction=False, statement_timeout=0.001)).error


def test_session_state_does_not_reach_the_workers_connection(run_step):
    assert run_step(jobs.SQL("CREATE TEMPORARY TABLE auth_group (name text)")).status == "succeeded"
    assert groups() == set()
    assert run_step(jobs.SQL(insert("a"))).status == "succeeded"
    assert groups() == {"a"}


@pytest.mark.once
def test_only_known_and_allowed_databases_are_accepted(db, settings):
    with pytest.raises(InvalidInput, match=r"cannot use the database 'other'\. They can use: default"):
        jobs.define("sql", steps=[jobs.SQL("SELECT 1", database="other")])
    settings.SCHEDULER_SQL_DATABASES = "reports"
    with pytest.raises(InvalidInput, match="cannot use the database 'default'"):
        jobs.define("sql", steps=[jobs.SQL("SELECT 1")])


@pytest.mark.postgres
@pytest.mark.needs("psycopg")
def test_rows_are_discarded_as_they_arrive(run_step):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run = run_step(jobs.SQL("SELECT 1; SELECT repeat('x', 100000) FROM generate_series(1, 3000)"))
    assert run.output == "SELECT 1\nSELECT 3000\n"
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 100 * 2**20 / RSS_BYTES


@pytest.mark.postgres
@pytest.mark.parametrize("direction", ["TO STDOUT", "FROM STDIN"])
def test_a_copy_through_the_worker_is_refused(run_step, direction):
    assert "COPY" in run_step(jobs.SQL(insert("a") + f"COPY auth_group {direction}")).error
    assert groups() == set()
