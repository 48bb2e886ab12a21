"""Timing a feature's operations at a usual size, at ten times that, and with the database far away."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from statistics import median
from typing import Any, TypeVar

from .figures import Figure, Measure
from .lab import Lab
from .site import Site

T = TypeVar("T")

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


def without_and_with_workers(lab: Lab, things: str, usual: int, module: str) -> Iterator[Figure]:
    """For a task module whose `time_calls` and `time_runs` take a size, and give names with milliseconds."""

    def timings(site: Site, size: int) -> dict[str, float]:
        calls = site.call(_in_client, module, "time_calls", size)
        site.start_workers()
        site.wait_until_quiet()
        return calls | site.call(_in_client, module, "time_runs", size)

    return at_each_size(lab, things, usual, timings, imports=[module])


def _in_client(module: str, function: str, size: int) -> dict[str, float]:
    return dict(getattr(import_module(module), function)(size))


def on_each(operation: Callable[[T], object], inputs: Sequence[T]) -> float:
    """The median milliseconds of a call with each input."""
    remaining = iter(inputs)
    return milliseconds(lambda: operation(next(remaining)), len(inputs))


def milliseconds(operation: Callable[[], object], repeats: int = 1) -> float:
    """The median of so many calls."""
    durations = []
    for _ in range(repeats):
        began = time.perf_counter()
        operation()
        durations.append(time.perf_counter() - began)
    return median(durations) * 1000
