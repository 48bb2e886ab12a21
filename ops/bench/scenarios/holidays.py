"""Firing 10,000 of 100,000 jobs that keep clear of holidays."""

from collections.abc import Iterator

from ..figures import Figure, Measure, Target
from ..lab import Lab

FIRE = Measure("Fire 10,000 of 100,000 jobs with holidays", "s", (Target(1),))


def run(lab: Lab) -> Iterator[Figure]:
    if lab.systems("belfry"):
        with lab.site() as site:
            site.call(define, lab.scaled(10_000), lab.scaled(100_000))
            site.sql("ANALYZE")
            yield FIRE.of("belfry", site.call(fire, lab.scaled(10_000)))


def define(due: int, total: int) -> None:
    from . import _holidays

    _holidays.define(due, total)


def fire(due: int) -> float:
    from . import _holidays

    return _holidays.fire(due)
