"""Timing a feature's operations at a usual size, at ten times that, and with the database far away."""

import time
from collections.abc import Callable, Iterator, Mapping
from statistics import median
from typing import Any

from .figures import Figure, Measure
from .lab import Lab
from .site import Site

# Fills a site to a size, and returns the milliseconds of each operation by name.
Timings = Callable[[Site, int], Mapping[str, float]]


def at_each_size(lab: Lab, things: str, usual: int, timings: Timings, **options: Any) -> Iterator[Figure]:
    """`things` says what the size counts, and `options` are those of `Lab.site`."""
    if not lab.systems("belfry"):
        return
    for size, distant in (usual, False), (10 * usual, False), (usual, True):
        measure = Measure(f"With {lab.scaled(size):,} {things}{', the database 1 ms away' * distant}", "ms")
        with lab.site(distant=distant, **options) as site:
            for operation, value in timings(site, lab.scaled(size)).items():
                yield measure.of(operation, value)


def milliseconds(operation: Callable[[], object], repeats: int = 1) -> float:
    """The median of so many calls."""
    durations = []
    for _ in range(repeats):
        began = time.perf_counter()
        operation()
        durations.append(time.perf_counter() - began)
    return median(durations) * 1000
