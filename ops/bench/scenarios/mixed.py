"""Drain ten task types, mixed, with 1 kB payloads."""

import random
from collections.abc import Iterator

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..systems import TYPES, System
from ..trial import Trial

DRAIN = Measure("Drain ten types with 1 kB payloads", "tasks/s", (Target(1.5, times="pgqueuer-*"),))
PADDING = random.Random(0).randbytes(500).hex()


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry", "pgqueuer-*"):
        yield DRAIN.of(system.name, drain(lab, system))
        if system.name == "belfry":
            # The tasks of a claim then lie scattered in the table.
            yield DRAIN.of("belfry, three priorities", drain(lab, system, BENCH_PRIORITIES="3"))


def drain(lab: Lab, system: System, **environment: str) -> float:
    with lab.site(system, BENCH_TYPES=str(TYPES), **environment) as site:
        return Trial(site).drain(lab.scaled(system.load * 2 // 3), client.enqueue_mixed, padding=PADDING)
