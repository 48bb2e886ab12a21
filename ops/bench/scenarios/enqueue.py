"""Enqueue in bulk and one at a time, with no worker running."""

from collections.abc import Iterator

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab

BULK = Measure("Enqueue in bulk", "tasks/s", (Target(2, times="pgqueuer-*"),))
SINGLE = Measure(
    "Enqueue one at a time", "tasks/s", (Target(1, times="pgqueuer-*"), Target(1, times="celery-solo"))
)


def run(lab: Lab) -> Iterator[Figure]:
    # A worker's batch size, pool and result store have no bearing here, so one of each system is enough.
    for system in lab.systems("belfry", "pgqueuer-1000", "huey", "dramatiq", "procrastinate", "celery-solo"):
        warm_up = range(100)
        single = range(warm_up.stop, warm_up.stop + lab.scaled(3_000))
        bulk = range(single.stop, single.stop + lab.scaled(max(system.load, 10_000)))
        with lab.site(system) as site:
            site.call(client.enqueue_each, warm_up)
            single_seconds = site.call(client.enqueue_each, single)
            bulk_seconds = site.call(client.enqueue_many, bulk)
            if (stored := site.call(client.unfinished)) != bulk.stop:
                raise RuntimeError(f"{system.name} holds {stored:,} of {bulk.stop:,} tasks.")
        yield BULK.of(system.name, len(bulk) / bulk_seconds)
        yield SINGLE.of(system.name, len(single) / single_seconds)
