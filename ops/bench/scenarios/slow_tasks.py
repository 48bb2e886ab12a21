"""Drain tasks that take 10 ms."""

from collections.abc import Iterator

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

SECONDS = 0.01
DRAIN = Measure(
    "Drain 10 ms tasks, which two processes could do 200 times a second", "tasks/s", (Target(180),)
)


def run(lab: Lab) -> Iterator[Figure]:
    # The asyncio systems are left out: a body that blocks would stall their event loops.
    for system in lab.systems("belfry", "huey", "celery-prefork"):
        with lab.site(system) as site:
            yield DRAIN.of(system.name, Trial(site).drain(lab.scaled(600), seconds=SECONDS))
