"""A project's unedited Celery tasks, chains and chords, with Belfry and without."""

import time
from collections.abc import Iterator

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial
from .drain import drain_with_history

LINKS = 5
WITH, WITHOUT = "shop-belfry", "shop-celery"


def _measure(title: str, unit: str, times: float) -> Measure:
    return Measure(title, unit, (Target(times, times=WITHOUT, subject=WITH),))


DRAIN = _measure("Drain an unedited Celery task", "tasks/s", 3)
DRAIN_LATE = _measure("Drain an unedited Celery task with acks_late", "tasks/s", 8)
DELAY = _measure("delay()", "calls/s", 0.65)
CHAINS = _measure("Drain chains of five", "chains/s", 3)
CHORD = _measure("A chord of 10,000, from its call to its result", "members/s", 3)


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems(WITH, WITHOUT):
        has_belfry, load = system.name == WITH, lab.scaled(system.load)
        with lab.site(system) as site:
            site.call(client.enqueue_each, range(100))
            calls = range(100, 100 + lab.scaled(3000))
            yield DELAY.of(system.name, len(calls) / site.call(client.enqueue_each, calls))
        for measure, environment in (DRAIN, {}), (DRAIN_LATE, {"BENCH_ACKS_LATE": "1"}):
            with lab.site(system, **environment) as site:
                trial = Trial(site)
                yield measure.of(
                    system.name, drain_with_history(trial, load) if has_belfry else trial.drain(load)
                )
        with lab.site(system, **({} if has_belfry else {"BENCH_REDIS_RESULTS": "1"})) as site:
            trial = Trial(site)
            yield CHAINS.of(
                system.name, trial.drain(lab.scaled(system.load // 10) * LINKS, start_chains) / LINKS
            )
            members = trial.numbers(lab.scaled(10_000))
            yield CHORD.of(system.name, len(members) / site.call(run_chord, members))
            site.ledger.check_ran_once(members)


def start_chains(numbers: range) -> None:
    from celery import chain

    from ..systems.shop_app import task

    for first in numbers[::LINKS]:
        chain(task.si(first + index) for index in range(LINKS)).delay()


def run_chord(numbers: range) -> float:
    """Return the seconds that it took."""
    from celery import chord

    from ..systems.shop_app import count, task

    began = time.monotonic()
    result = chord([task.s(number) for number in numbers])(count.s())
    # Following its parents, Celery looks through all the members again after each one's result.
    if (counted := result.get(timeout=600, follow_parents=False)) != len(numbers):
        raise RuntimeError(f"The body of a chord of {len(numbers):,} got {counted:,} results.")
    return time.monotonic() - began
