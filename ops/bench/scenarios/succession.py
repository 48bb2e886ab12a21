"""Tasks that follow one another: a lone chain or workflow of ten empty steps, and one busy `ordered` key."""

import time
from collections.abc import Callable, Iterator
from statistics import median

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

LONG = 10
WARM_UP = 6
STEPS = Measure(
    "Ten empty steps, from the call to the last one's start",
    "ms",
    (Target(25, subject="belfry workflow"), Target(25, subject="belfry chain")),
)
ORDERED = Measure("Drain one ordered key", "tasks/s", (Target(700),))


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(system, imports=[f"{__package__}._workflows"]) as site:
            trial = Trial(site)
            yield STEPS.of("belfry workflow", time_steps(trial, start_workflow, lab.scaled(20)))
            yield ORDERED.of("belfry", trial.drain(lab.scaled(1500), enqueue_in_order))
    for system in lab.systems("shop-belfry"):
        with lab.site(system) as site:
            yield STEPS.of("belfry chain", time_steps(Trial(site), start_chain, lab.scaled(20)))


def time_steps(trial: Trial, start: Callable[[range], float], repeats: int) -> float:
    times = []
    for _ in range(WARM_UP + repeats):
        called = trial.site.call(start, numbers := trial.numbers(LONG))
        trial.wait_until_finished(numbers)
        times.append((trial.site.ledger.starts[numbers[-1]] - called) * 1000)
    return median(times[WARM_UP:])


def start_workflow(numbers: range) -> float:
    """Return when it was called."""
    from ._workflows import long_workflow

    called = time.monotonic()
    long_workflow.start({"first": numbers.start})
    return called


def start_chain(numbers: range) -> float:
    from celery import chain

    from ..systems.shop_app import task

    steps, called = chain(task.si(number) for number in numbers), time.monotonic()
    steps.delay()
    return called


def enqueue_in_order(numbers: range) -> None:
    from ..systems.belfry_app import tasks

    tasks[0].using(ordered=lambda number: "one").enqueue_many({"number": number} for number in numbers)
