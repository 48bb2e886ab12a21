"""Steady loads of 100, 1,000 and 5,000 tasks a second, by which to size a database."""

from collections.abc import Iterator

from ..figures import Figure, Measure
from ..lab import Lab
from ..trial import Trial
from . import _loads

RATES, SECONDS = (100, 1_000, 5_000), 4
MEASURES = (
    Measure("A task starts under a steady load, p50", "ms"),
    Measure("A task starts under a steady load, p99", "ms"),
    Measure("The database's CPU for each task of a steady load", "ms"),
    Measure("WAL for each task of a steady load", "bytes"),
)


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(system, **_loads.NO_BROKER) as site:
            trial = Trial(site)
            for rate in RATES:
                load = _loads.apply(lab, trial, rate, SECONDS, together=True)
                for measure, value in zip(MEASURES, load, strict=True):
                    yield measure.of(f"{rate:,} a second", value)
