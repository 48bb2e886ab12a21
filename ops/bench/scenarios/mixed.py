"""Drain ten task types, mixed, with 1 kB payloads."""

import random
from collections.abc import Iterator

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..systems import TYPES
from ..trial import Trial

DRAIN = Measure("Drain ten types with 1 kB payloads", "tasks/s", (Target(1.5, times="pgqueuer-*"),))
PADDING = random.Random(0).randbytes(500).hex()


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry", "pgqueuer-*"):
        with lab.site(system, BENCH_TYPES=str(TYPES)) as site:
            count = lab.scaled(system.load * 2 // 3)
            yield DRAIN.of(system.name, Trial(site).drain(count, client.enqueue_mixed, padding=PADDING))
