"""Judging rates, paces, debounces and fairness by when the tasks' bodies really started.

A frozen process starts a body late, and then close to the next one. So the gap between two starts proves
nothing. But no stall makes a start early, so each is compared with a moment that came before: a call, or the
claim of an earlier task.
"""

import time
from collections import defaultdict

from django.db import transaction

from tasks_app.engine.gate.rates import PACE_LEAD_SECONDS
from tasks_app.models import TaskRun
from tests.sample.campaign import RATE
from tests.sample.campaign_timing import (
    DEBOUNCE_SECONDS,
    PACE_SECONDS,
    WINDOW_SECONDS,
    debounced,
    in_turn,
    paced,
    rated,
)
from tests.support import journal

CLOCK_ERROR = 0.01  # SQLite tells the time in milliseconds, and the wall clock drifts against the other.
PACED_TOGETHER = 5
FLOOD = 12


def send(load, number):
    load.offer(rated, [{}] * (2 * RATE + 1))
    with transaction.atomic():
        for _ in range(PACED_TOGETHER):
            paced.delay()
    flood(load, number)


def send_debounced(load, number):
    """Each key is called twice, with the time between two feeds in between."""
    load.offer(debounced, [{"key": key, "called_at": time.monotonic()} for key in (number, number + 1)])


def flood(load, burst, kind=in_turn):
    calls = [{"burst": burst, "customer": "early"}] * FLOOD + [{"burst": burst, "customer": "late"}]
    load.offer(kind, calls)


def happened():
    return {
        f"a task that is {event}": journal.entries(event) for event in ("rated", "paced", "debounced")
    } | {"a flood of fair tasks": turns_of_latecomers()}


def started_over_the_rate():
    return _too_soon("rated", RATE, WINDOW_SECONDS, CLOCK_ERROR)


def started_ahead_of_the_pace():
    """A paced task waits for its moment by its process's idea of the time, which a stall can put ahead."""
    return _too_soon("paced", 1, PACE_SECONDS, PACE_LEAD_SECONDS + CLOCK_ERROR)


def _too_soon(event, size, window, margin):
    """Of the tasks that could not start before some moment, only `size` start in each window after it."""
    to_wall_clock, wrong = time.time() - time.monotonic(), []
    starts = [(entry.at + to_wall_clock, entry.not_before) for entry in journal.entries(event)]
    starts = sorted((at, not_before or at) for at, not_before in starts)  # With no permit, nothing held it.
    for _, moment in starts:
        later = (at - moment for at, not_before in starts if not_before >= moment)
        wrong += [
            (number, seconds)
            for number, seconds in enumerate(later)
            if seconds < number // size * window - margin
        ]
    return wrong


def debounced_too_briefly():
    """A run has the arguments of the newest call. One that is repeated after a crash does not wait again."""
    crashed = set(
        TaskRun.objects.filter(type=debounced.type, status="lost").values_list("task_id", flat=True)
    )
    return [
        (entry.id, entry.at - entry.called_at)
        for entry in journal.entries("debounced")
        if entry.at - entry.called_at < DEBOUNCE_SECONDS - CLOCK_ERROR and entry.id not in crashed
    ]


def unfair_turns():
    """The call that comes after a flood has the second turn, where without fairness it would have the last.

    A process that is struck with that call in hand puts it behind the others. So a few may be late.
    """
    turns = turns_of_latecomers()
    late = [turn for turn in turns if turn > FLOOD // 2]
    return late if len(late) > len(turns) / 4 else []


def turns_of_latecomers():
    bursts = defaultdict(list)
    for entry in journal.entries("in turn"):
        bursts[entry.burst].append(entry.customer)
    return [customers.index("late") for customers in bursts.values() if "late" in customers]
