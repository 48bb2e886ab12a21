"""Each call on tasks and their handles, and each kind of task from enqueue to record."""

from collections.abc import Iterator
from importlib import import_module

from ..figures import Figure
from ..lab import Lab
from ..site import Site
from ..sizes import at_each_size

TASKS = f"{__package__}._tasks"


def run(lab: Lab) -> Iterator[Figure]:
    yield from at_each_size(lab, "tasks", 1_000, timings, imports=[TASKS])


def timings(site: Site, size: int) -> dict[str, float]:
    calls = site.call(in_client, "time_calls", size)
    site.start_workers()
    site.wait_until_quiet()
    return calls | site.call(in_client, "time_runs", size)


def in_client(name: str, size: int) -> dict[str, float]:
    found: dict[str, float] = getattr(import_module(TASKS), name)(size)
    return found
