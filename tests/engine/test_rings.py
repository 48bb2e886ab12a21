import os
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest
from django.db import connection, transaction

from tasks_app.engine import rings
from tasks_app.engine.database import db
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.rings import pipes, sending, throttle, wakeups
from tests.sample.basics import add
from tests.support.servers import PgBouncer
from tests.support.statements import round_trips
from tests.support.waiting import wait_until


@pytest.fixture
def listener(transactional_db, monkeypatch):
    monkeypatch.setattr(sending, "_throttle", throttle.Throttle())
    with closing(rings.Listener(wakeups.CHANNEL)) as listener:
        listener.open()
        assert listener.hears
        yield listener


def heard_so_far(listener):
    """Rings arrive in order, so all that was sent before the last one has come when that has."""
    wakeups.ring("last")
    names = set()
    wait_until(lambda: names.update(listener.wait(1)) or "last" in names)
    return names - {"last"}


def test_an_enqueue_is_heard_only_once_it_is_committed(listener):
    with transaction.atomic():
        add.using(queue="kept").enqueue(1)
        with suppress(KeyError), transaction.atomic():
            add.using(queue="undone").enqueue(1)
            raise KeyError
        assert listener.wait(0.05) == set()
    assert heard_so_far(listener) == {"kept"}


def test_a_ring_that_was_rolled_back_does_not_hide_a_later_one(listener):
    with transaction.atomic():
        with suppress(KeyError), transaction.atomic():
            wakeups.ring("mail")
            raise KeyError
        wakeups.ring("mail")
    assert heard_so_far(listener) == {"mail"}


def test_any_names_arrive_whole_and_only_on_their_channel(listener):
    names = ("it's 100% é\\", "+a b", *(f"queue-{number:030}" for number in range(500)))
    rings.ring("belfry_other", ["elsewhere"])
    wakeups.ring(names)
    assert heard_so_far(listener) == set(names)


@pytest.mark.postgres
def test_a_transaction_rings_once_and_after_its_commit(listener):
    with round_trips() as sent, transaction.atomic():
        for _ in range(3):
            add.enqueue(1)
        assert not any("NOTIFY" in each for each in sent)
    assert sum("NOTIFY" in each for each in sent) == 1


def test_a_queue_that_is_taken_nearby_is_rung_for_only_by_a_broadcast(listener, monkeypatch):
    monkeypatch.setattr(wakeups, "local_listeners", [lambda queue: queue == "near"])
    wakeups.ring(("near", "far"))
    assert heard_so_far(listener) == {"far"}
    wakeups.broadcast("near")
    assert heard_so_far(listener) == {"near"}


def test_the_engine_rings_on_its_own_connection(listener):
    connection.close()
    with engine_connection_as_default(), db.transaction():
        wakeups.ring("mail")
    assert connection.connection is None
    assert heard_so_far(listener) == {"mail"}


def rings_in_each_period(monkeypatch, calls, seconds_each):
    clock, limiter = SimpleNamespace(monotonic=None), throttle.Throttle()
    monkeypatch.setattr(throttle, "time", clock)
    for number, count in enumerate(calls):
        clock.monotonic = lambda now=number * throttle.PERIOD_SECONDS: now
        yield [word for _ in range(count) for word in limiter.words("any", ["mail"], seconds_each)]


def test_a_process_that_stays_busy_rings_once_in_a_period(monkeypatch):
    first, *rest = rings_in_each_period(monkeypatch, [1000, 1000, 2, 2, 1000, 0, 1], 0)
    assert 100 < len(first) < 130
    assert first == ["mail"] * (len(first) - 1) + ["+mail"]
    assert rest == [["+mail"], ["+mail"], ["mail", "mail"], first, [], ["mail"]]


def test_slow_rings_are_cut_short_sooner_but_a_few_never_are(monkeypatch):
    few, many = rings_in_each_period(monkeypatch, [4, 100], 60)
    assert few == ["mail"] * 4
    assert len(many) <= 6
    assert many[-1] == "+mail"


def test_a_listener_reports_a_burst_again_and_again_until_its_period_is_over(listener, monkeypatch):
    monkeypatch.setattr(throttle, "PERIOD_SECONDS", 3600)
    for _ in range(200):
        wakeups.ring("mail")
    assert heard_so_far(listener) == {"mail"}
    assert [listener.wait(60) for _ in range(3)] == [{"mail"}] * 3

    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600)
    monkeypatch.setattr("tasks_app.engine.rings.listener.time", later)
    assert listener.wait(60) == {"mail"}
    assert listener.wait(0.05) == set()


def test_a_listener_passes_over_the_names_that_it_does_not_want(listener):
    with closing(wakeups.listen(lambda name: name != "mail")) as choosy:
        choosy.open()
        for _ in range(200):
            wakeups.ring("mail")
        wakeups.ring("reports")
        assert heard_so_far(choosy) == {"reports"}


def test_another_descriptor_ends_a_wait(listener):
    reading, writing = os.pipe()
    os.write(writing, b"!")
    assert listener.wait(3600, reading) == set()
    os.close(reading)
    os.close(writing)


def test_a_projects_test_counts_neither_a_query_nor_a_callback(
    db, django_assert_num_queries, django_capture_on_commit_callbacks
):
    with django_capture_on_commit_callbacks() as callbacks, django_assert_num_queries(0):
        wakeups.ring("mail")
        wakeups.note_later_task()
    assert callbacks == []


@pytest.mark.postgres
def test_a_listener_comes_back_after_its_connection_is_cut(listener, backend):
    backend.postgres.cut_connections()
    wakeups.ring("lost")  # It does not raise.
    connection.close()
    wait_until(lambda: not listener.wait(1) and not listener.hears)
    wait_until(lambda: not listener.wait(1) and listener.hears)
    assert heard_so_far(listener) == set()


@pytest.mark.postgres
def test_behind_pgbouncer_a_listener_knows_that_it_cannot_hear(transactional_db, backend):
    with PgBouncer(backend.postgres) as bouncer, pytest.MonkeyPatch.context() as patch:
        patch.setitem(connection.settings_dict, "PORT", bouncer.port)
        with closing(rings.Listener(wakeups.CHANNEL)) as listener:
            assert listener.wait(0.01) == set()
            assert not listener.hears
        with backend.postgres.session(bouncer.url) as cursor:
            cursor.execute("SELECT pg_listening_channels()")
            assert cursor.fetchall() == []


@pytest.mark.once
def test_the_pipe_of_a_killed_listener_is_removed(listener):
    pipe = pipes.folder() / f"{wakeups.CHANNEL}.killed"
    os.mkfifo(pipe)
    assert heard_so_far(listener) == set()
    assert not pipe.exists()
