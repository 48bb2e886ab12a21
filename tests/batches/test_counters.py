import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from tasks_app.batches import counters
from tasks_app.batches.counters import Counts
from tasks_app.models import ArmedCounter, CounterShare

pytestmark = pytest.mark.usefixtures("transactional_db")

KEY = "test:1"


@pytest.fixture
def ended(monkeypatch):
    keys = []
    monkeypatch.setitem(counters._handlers, "test", lambda key: keys.append(key) or True)
    return keys


def test_a_counter_ends_once_it_is_armed_and_nothing_is_pending(ended):
    counters.add(KEY, Counts(members=2))
    counters.add(KEY, Counts(succeeded=1, failed=1))
    counters.add(KEY, Counts(members=1))
    counters.arm(KEY)
    assert ended == []

    counters.add(KEY, Counts(cancelled=1))
    counters.end_finished()
    assert (ended, *counters.counts([KEY])) == ([KEY], Counts(3, 1, 1, 1))


def test_the_sweep_ends_a_counter_that_could_not_be_ended_after_its_commit(ended, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(counters._handlers, "test", lambda keys: 1 / 0)
        counters.arm(KEY)
    assert ended == []

    counters.end_finished()
    assert ended == [KEY]


@pytest.mark.postgres
def test_the_last_members_end_together_and_none_waits_for_another(ended):
    workers = 4
    counters.add(KEY, Counts(members=10 * workers))
    counters.arm(KEY)
    all_have_counted = threading.Barrier(workers, timeout=30)

    def work(_):
        for _ in range(10):
            with transaction.atomic():
                counters.add(KEY, Counts(succeeded=1))
                all_have_counted.wait()
        connection.close()

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, range(workers)))

    assert ended == [KEY]
    assert CounterShare.objects.count() <= 2 * workers


def test_a_handler_that_raises_keeps_no_other_counter_from_ending(ended):
    counters.arm("a kind that nobody knows:1")
    ArmedCounter.objects.create(key=KEY)
    assert (counters.end_finished(), ended, ArmedCounter.objects.count()) == (1, [KEY], 1)
