"""Workflows that are functions, with ten recorded steps, beside DBOS."""

import random
import time
from collections.abc import Callable, Iterator
from statistics import median

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

STEPS = 10
LONE_RUNS = 50
LONG_STEPS = 10_000
IMPORTS = [f"{__package__}._functions"]

COMPLETE = Measure("Complete workflows of ten recorded steps", "workflows/s", (Target(3, times="dbos-*"),))
LONE = Measure("A lone one, from its start to its last step", "ms", (Target(0.4, times="dbos-*"),))
LONG = Measure("Steps of one run that has 10,000", "steps/s")


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry", "dbos-*"):
        is_belfry = system.name == "belfry"
        start = start_on_belfry if is_belfry else start_on_dbos
        with lab.site(system, imports=IMPORTS) as site:
            trial = Trial(site)
            count = lab.scaled(1500 if is_belfry else 400)
            yield COMPLETE.of(system.name, trial.drain(count * STEPS, start) / STEPS)
            yield LONE.of(system.name, _lone(trial, start))
            if is_belfry:
                length = lab.scaled(LONG_STEPS)
                yield LONG.of(system.name, trial.drain(length, start, steps=length))
    for system in lab.systems("dbos-*")[:1]:
        with lab.site(system) as site:
            numbers = range(LONE_RUNS * STEPS)
            sent = site.call(one_by_one, run_on_dbos_in_place, numbers)
            yield LONE.of("dbos-in-the-caller", _median_time(site.ledger.start_times(numbers), sent))


def _lone(trial: Trial, start: Callable[[range], None]) -> float:
    numbers = trial.numbers(LONE_RUNS * STEPS)
    sent = trial.site.call(one_by_one, start, numbers)
    trial.wait_until_finished(numbers)
    return _median_time(trial.site.ledger.start_times(numbers), sent)


def _median_time(starts: "memoryview[float]", sent: list[float]) -> float:
    return median((last - at) * 1000 for last, at in zip(starts[STEPS - 1 :: STEPS], sent, strict=True))


def one_by_one(start: Callable[[range], None], numbers: range) -> list[float]:
    pauses, sent = random.Random(0), []
    for first in numbers[::STEPS]:
        time.sleep(pauses.uniform(0.06, 0.09))
        sent.append(time.monotonic())
        start(range(first, first + STEPS))
    return sent


def start_on_belfry(numbers: range, steps: int = STEPS) -> None:
    from . import _functions

    for first in numbers[::steps]:
        _functions.steps.start({"first": first, "count": steps})


def start_on_dbos(numbers: range) -> None:
    from ..systems import dbos_app

    for first in numbers[::STEPS]:
        dbos_app.start(first, STEPS)


def run_on_dbos_in_place(numbers: range) -> None:
    """DBOS's quickest way for a lone workflow: the caller runs it itself, with no queue and no worker."""
    from ..systems import dbos_app

    dbos_app.launch()
    dbos_app.steps(numbers.start, STEPS)
