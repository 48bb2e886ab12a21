"""A fair key is not starved by those of its calls that do not start."""

from itertools import count

import pytest

from tasks_app import Concurrency, Rate
from tasks_app.engine import control
from tasks_app.engine.claiming.claim import Claimer, OneTask, Remainder
from tasks_app.engine.gate import parking_ahead, unused_turns, waking
from tasks_app.engine.settling.settle import settle
from tasks_app.engine.tasks import task_locks
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import RunStatus, WorkerTask
from tests.sample.flow_control import work

pytestmark = pytest.mark.usefixtures("transactional_db")

MANY = 600
fair = work.using(fair="{customer}")
hourly = fair.using(limits=[Rate(1, "1h")])


def calls(customer, number, value=None):
    return [{"customer": customer, "value": value}] * number


def starts():
    """Run one task after another, and yield each one's arguments."""
    claimer = Claimer(None)
    while (
        claim := claimer.claim("default", task_locks.new_token(), OneTask())
    ).tasks or claim.remainder is not Remainder.NOTHING:
        for task in claim.tasks:
            arguments = WorkerTask.objects.get(id=task.id).data
            settle([Outcome(task, RunStatus.SUCCEEDED)])
            yield arguments


def place_of_wanted():
    return next(place for place, each in zip(count(1), starts()) if each["value"] == "wanted")


@pytest.mark.parametrize("spared", [0, 3])
def test_after_a_cancel_the_key_has_a_start_in_each_round(monkeypatch, spared):
    monkeypatch.setattr(unused_turns, "MOVED_IN_A_LINE", 4)
    withdrawn = fair.enqueue_many(calls("a", MANY))[spared:]
    fair.enqueue_many(calls("a", 10) + calls("b", MANY))
    control.cancel([each.id for each in withdrawn])

    customers = (each["customer"] for each in starts())
    assert "".join(next(customers) for _ in range(2 * (10 + spared))) == "ab" * (10 + spared)


@pytest.mark.parametrize("stuck", [hourly, fair.using(unique=True)], ids=["held", "absorbed"])
@pytest.mark.parametrize("in_a_claim", [MANY, MANY // 3])
def test_the_first_claims_pass_over_many_calls_that_cannot_start(monkeypatch, stuck, in_a_claim):
    monkeypatch.setattr(parking_ahead, "MAX_IN_A_CLAIM", in_a_claim)
    stuck.enqueue_many(calls("a", MANY))
    fair.enqueue_many(calls("a", 1, "wanted") + calls("b", MANY))
    assert place_of_wanted() <= 3 + MANY // in_a_claim


def test_absorbed_calls_that_were_parked_ahead_all_end():
    handles = fair.using(unique=True).enqueue_many(calls("a", 100))
    assert len([*starts()]) == 1
    assert {each.status for each in handles} == {"succeeded"}


def test_a_round_passes_over_many_calls_that_each_have_an_obstacle_of_their_own():
    each_hourly = fair.using(limits=[Rate(1, "1h", key="{value}")])
    each_hourly.enqueue_many({"customer": "c", "value": n} for n in range(200))
    assert len([*starts()]) == 200
    each_hourly.enqueue_many({"customer": "a", "value": n} for n in range(200))
    fair.enqueue_many(calls("a", 1, "wanted") + calls("b", 200))
    assert place_of_wanted() < 40


def test_a_new_call_does_not_queue_behind_held_ones():
    hourly.enqueue_many(calls("a", MANY))
    assert len([*starts()]) == 1
    fair.enqueue_many(calls("b", MANY) + calls("a", 1, "wanted"))
    assert place_of_wanted() <= 2


def test_the_calls_behind_held_ones_take_turns_again():
    hourly.enqueue_many(calls("a", 100))
    fair.enqueue_many(calls("a", 100, "wanted") + calls("b", MANY))
    place_of_wanted()

    customers = (each["customer"] for each in starts())
    assert "".join(next(customers) for _ in range(40)).count("a") in (19, 20, 21)


def test_held_calls_keep_their_order_and_their_turns():
    single = fair.using(limits=[Concurrency(1)])
    single.enqueue("c")
    [holder] = Claimer(None).claim("default", task_locks.new_token(), OneTask()).tasks
    for first in 0, 30:
        single.enqueue_many({"customer": key, "value": first + n} for key in "ab" for n in range(30))
        assert [*starts()] == []
    settle([Outcome(holder, RunStatus.SUCCEEDED)])
    waking.wake_all()

    order = [(each["customer"], each["value"]) for each in starts()]

    for key in "ab":
        assert [value for customer, value in order if customer == key] == [*range(60)]
    assert sum(customer == "a" for customer, _ in order[:40]) in range(18, 23)
