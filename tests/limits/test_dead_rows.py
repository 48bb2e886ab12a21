"""Claims that start past the dead rows which an old snapshot keeps, and still miss nothing."""

import pytest

from tasks_app import Concurrency
from tasks_app.engine.claiming.claim import Claimer, OneTask, hand_back
from tasks_app.engine.database import dead_rows
from tasks_app.engine.tasks import task_locks
from tests.sample.basics import add, echo

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def take(monkeypatch):
    """Claim one task, in a process whose every whole read has been slow."""
    monkeypatch.setattr(dead_rows, "slowed_by_dead_tuples", lambda seconds: True)
    for name, value in {"ready": {}, "running": dead_rows.RunningFloor()}.items():
        monkeypatch.setattr(dead_rows, name, value)
    for name, value in {"PAUSE_FACTOR": 10**6, "LATE_IDS": 0, "CLOCK_MARGIN": 0.002}.items():
        monkeypatch.setattr(dead_rows, name, value)
    claimer = Claimer(None)
    return lambda: next(iter(claimer.claim("default", task_locks.new_token(), OneTask()).tasks), None)


def test_priorities_hold_and_a_row_below_the_floor_waits_only_for_the_next_whole_read(take, monkeypatch):
    plain = [handle.id for handle in echo.enqueue_many([{}] * 3)]
    first, _ = take(), take()
    hand_back([first])
    low, high = (echo.using(priority=priority).enqueue().id for priority in (-1, 1))

    assert [take().id for _ in range(3)] == [high, plain[2], low]
    assert take() is None
    monkeypatch.setattr(dead_rows.FullScans, "is_due", True)
    assert take().id == first.id


@pytest.mark.parametrize("limit", [{"max_running": 2}, {"limits": [Concurrency(2)]}])
def test_an_old_holder_still_counts_and_a_woken_task_is_found_at_once(take, limit):
    old, *others = add.using(**limit).enqueue_many([{"a": 1}] * 12)
    assert take().id == old.id

    for expected in others:
        assert take().id == expected.id
        assert [take(), take()] == [None, None]
        expected.cancel()
