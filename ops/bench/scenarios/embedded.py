"""Belfry on SQLite and the embedded broker, against plain Celery on Redis."""

from collections.abc import Iterator

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

DRAIN = Measure("Drain no-op tasks, Belfry on SQLite", "tasks/s", (Target(1, times="celery-*"),))
START = Measure("Enqueue to start on SQLite, the slowest", "ms", (Target(100),))


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(system, embedded=True) as site:
            trial = Trial(site)
            yield START.of(system.name, max(trial.latencies(max(20, lab.scaled(100)))))
            yield DRAIN.of(system.name, trial.drain(lab.scaled(50_000)))
    for system in lab.systems("celery-solo"):
        with lab.site(system) as site:
            yield DRAIN.of(system.name, Trial(site).drain(lab.scaled(system.load)))
