"""After a crash with many tasks running, each further crash halves how many run together."""

from collections import Counter

import pytest

from tasks_app.engine.claiming import rescue
from tasks_app.engine.claiming.claim import Claimer
from tasks_app.engine.enqueueing import future
from tasks_app.engine.tasks import task_locks
from tasks_app.worker.capacity import Capacity, Durations
from tests.sample.attempts import one_of_a_crowd

pytestmark = pytest.mark.django_db


def claim(busy=0):
    while future.move_due():
        pass
    room = Capacity(Durations(), 500, busy=Counter({one_of_a_crowd.type: busy}))
    return Claimer("gone").claim("default", task_locks.new_token(), room)


def crash(taken):
    assert rescue.rescue(
        rescue.claimed_by("gone"), task_locks.prefix_of(taken.token), rescue.Crash("it was tried")
    )
    return len(taken.tasks)


def test_each_crash_after_the_first_halves_the_set_until_few_are_left():
    culprit, *_ = one_of_a_crowd.enqueue_many([{}] * 200)

    assert [crash(claim()) for _ in range(9)] == [200, 200, 100, 50, 25, 12, 1, 1, 1]

    assert "3 times with this task" in culprit.run.error


def test_newer_tasks_do_not_keep_the_process_too_full_for_the_suspects():
    one_of_a_crowd.enqueue_many([{}] * 40)
    for _ in range(2):
        crash(claim())
    one_of_a_crowd.enqueue_many([{}] * 10)

    assert (len(claim(busy=20).tasks), len(claim(busy=15).tasks)) == (0, 5)
