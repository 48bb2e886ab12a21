"""Calls that the database refuses, or would: each is raised to its caller, or goes on without it."""

import os
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import StringIO

import pytest
from celery import chain, chord, group
from django.contrib.auth.models import Group
from django.core import checks
from django.core.management import call_command
from django.db import OperationalError, ProgrammingError, connection, transaction

from tasks_app import InvalidInput
from tasks_app.celery.calling import ids, transactions
from tasks_app.engine.database import db
from tasks_app.models import Chord, FutureTask, WorkerTask
from tasks_app.operations.monitoring import health
from tests.sample import adopted
from tests.sample.basics import echo
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("transactional_db")

ONE = adopted.plus.si(1, 2)
LIKE_DJANGO = "SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public"
NOT_FOR_LATER = "REVOKE INSERT ON tasks_app_futuretask FROM shop"


@pytest.fixture
def become(backend):
    """Go on as a new role that has these grants."""

    def become(*grants):
        for grant in grants:
            backend.postgres.execute(f"GRANT {grant} TO shop")
        db.query("SET ROLE shop")

    backend.postgres.execute("CREATE ROLE shop")
    yield become
    db.disconnect()
    backend.postgres.execute("DROP OWNED BY shop; DROP ROLE shop")


def warned():
    return [each.msg for each in checks.run_checks(databases=["default"]) if each.id == "belfry.W020"]


@pytest.mark.postgres
def test_the_rights_that_django_needs_are_enough_for_tasks_that_run_later(become):
    become(LIKE_DJANGO)
    with transaction.atomic():
        Group.objects.create(name="kept")
        adopted.plus.delay(1, 2)
        adopted.plus.apply_async((1, 2), countdown=60)
    later = echo.using(run_after=60).enqueue_many([{}] * 20)

    assert (Group.objects.count(), WorkerTask.objects.count(), FutureTask.objects.count()) == (1, 1, 21)
    assert echo.enqueue().id > max(each.id for each in later)


@pytest.mark.postgres
def test_a_missing_right_is_raised_and_leaves_the_transaction_whole(become, backend):
    become(LIKE_DJANGO)
    backend.postgres.execute(NOT_FOR_LATER)
    with transaction.atomic():
        Group.objects.create(name="kept")
        adopted.plus.delay(1, 2)
        with pytest.raises(ProgrammingError, match="permission denied for table"):
            adopted.plus.apply_async((1, 2), countdown=1)

    assert (Group.objects.count(), WorkerTask.objects.count()) == (1, 1)
    [problem] = health.database_problems()
    assert "shop lacks INSERT on tasks_app_futuretask" in problem
    assert warned() == [problem]


@pytest.mark.postgres
def test_a_transaction_that_an_enqueue_has_broken_does_not_pass_for_committed(become, backend):
    become(LIKE_DJANGO)
    backend.postgres.execute(NOT_FOR_LATER)
    committed = []
    with transaction.atomic():
        transaction.on_commit(lambda: committed.append(True))
        with suppress(ProgrammingError):
            echo.using(run_after=60).enqueue()
    assert not committed


@pytest.mark.postgres
def test_with_no_grants_a_call_raises(become):
    become()
    with pytest.raises(ProgrammingError, match="permission denied"):
        adopted.plus.delay(1, 2)
    assert "lacks SELECT, INSERT, UPDATE, DELETE on tasks_app_" in health.database_problems()[0]
    assert len(warned()) == 1


@pytest.mark.postgres
def test_the_stated_rights_are_enough_and_the_health_check_tells_of_the_vacuum(become, run_due):
    assert health.warnings() == []
    become(LIKE_DJANGO)
    adopted.plus.apply_async((1, 2), countdown=60)
    result = adopted.plus.delay(1, 2)
    run_due()
    call_command("scheduler", "health", stdout=(output := StringIO()))

    assert (result.get(), FutureTask.objects.count(), warned()) == (3, 1, [])
    assert output.getvalue().startswith("Belfry is healthy.\nThe database role cannot vacuum")


@pytest.mark.parametrize(
    ("bad", "complaint"), [("x" * 3000, "3,000 bytes"), ("é" * 501, "1,002 bytes"), ("a\0b", "NUL")], ids=len
)
def test_a_bad_id_is_refused_at_the_call_wherever_it_is_in_a_canvas(bad, complaint):
    def good():
        return ONE.clone()

    def named():
        return good().set(task_id=bad)

    for canvas in (
        named(),
        good().set(link=[named()]),
        good().on_error(named()),
        chain(good(), good(), named()),
        chain(good(), group(good(), named()), good()),
        group(good(), named()),
        group(good(), chain(good(), named())),
        chord([good(), named()], good()),
        chord([good(), good()], named()),
    ):
        with pytest.raises(InvalidInput, match=complaint):
            canvas.apply_async()
        assert (WorkerTask.objects.count(), Chord.objects.count()) == (0, 0)


def test_the_longest_ids_fit(run_due):
    first, second, third = (secrets.token_hex(ids.LONGEST_ID_BYTES // 2) for _ in range(3))
    members = [ONE.clone().set(task_id=first), ONE.clone()]
    result = chord(members, ONE.clone().set(task_id=second)).apply_async(group_id=third)
    run_due()
    assert result.get(timeout=10) == 3


@pytest.mark.postgres
def test_a_chord_from_a_read_only_session_goes_to_the_broker_and_ends(cluster):
    cluster.worker()
    db.query("SET default_transaction_read_only = on")
    result = chord([ONE.clone(), ONE.clone()], adopted.plus.s([7])).apply_async()
    assert result.get(timeout=60) == [3, 3, 7]


@pytest.mark.postgres
def test_a_finished_id_is_used_again_on_a_stale_connection(backend, run_due):
    adopted.plus.apply_async((1, 2), task_id="nightly")
    run_due()
    backend.postgres.cut_connections()

    adopted.plus.apply_async((3, 4), task_id="nightly")

    assert WorkerTask.objects.get().external_id == "nightly"


@pytest.mark.postgres
def test_a_call_whose_reply_was_lost_is_stored_once(monkeypatch):
    enqueue = transactions.enqueue

    def without_reply(call):
        enqueue(call)
        connection.connection.close()
        raise OperationalError("The server closed the connection.")

    monkeypatch.setattr(transactions, "enqueue", without_reply)
    adopted.plus.delay(1, 2)
    assert WorkerTask.objects.count() == 1


@pytest.mark.postgres
@pytest.mark.parametrize(("model", "options"), [(WorkerTask, {}), (FutureTask, {"countdown": 60})])
def test_a_call_whose_connection_breaks_during_a_slow_commit_is_stored_once(backend, model, options):
    """A deferred trigger holds up the commit, as a synchronous replica would."""
    waiting = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    looking = "SELECT 1 FROM pg_stat_activity WHERE query LIKE '%xact_start%' AND pid <> pg_backend_pid()"

    def break_connection_and_let_commit(replica, callers_socket):
        try:
            wait_until(lambda: backend.postgres.execute(waiting))
            callers_socket.shutdown(socket.SHUT_RDWR)
            wait_until(lambda: backend.postgres.execute(looking) or backend.postgres.execute(waiting)[1:])
        finally:
            replica.execute("SELECT pg_advisory_unlock(1)")

    backend.postgres.execute(
        f"""CREATE FUNCTION replicate() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER replicate AFTER INSERT ON {model._meta.db_table}
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION replicate()"""
    )
    connection.ensure_connection()
    try:
        with (
            backend.postgres.session() as replica,
            socket.socket(fileno=os.dup(connection.connection.fileno())) as callers_socket,
            ThreadPoolExecutor(1) as thread,
        ):
            replica.execute("SELECT pg_advisory_lock(1)")
            fault = thread.submit(break_connection_and_let_commit, replica, callers_socket)
            adopted.plus.apply_async((1, 2), **options)
            fault.result()
    finally:
        backend.postgres.execute("DROP FUNCTION replicate CASCADE")

    assert model.objects.count() == 1
