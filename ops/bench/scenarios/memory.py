"""Memory of a worker, and of enqueueing a million tasks from a generator."""

import re
from collections.abc import Iterator
from pathlib import Path

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

WORKER = Measure("A worker with all its processes (PSS)", "MB", (Target(2, times="celery-django"),))
ENQUEUE = Measure("Peak while enqueueing a million tasks from a generator (RSS)", "MB", (Target(200),))


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry", "celery-django"):
        with lab.site(system) as site:
            trial = Trial(site)
            trial.run(lab.scaled(system.load // 3))
            yield WORKER.of(system.name, sum(worker.megabytes() for worker in trial.workers))
    for system in lab.systems("belfry"):
        with lab.site(system) as site:
            site.call(client.enqueue_many, range(lab.scaled(1_000_000)))
            yield ENQUEUE.of(system.name, site.call(peak_megabytes))


def peak_megabytes() -> float:
    # Not getrusage, whose peak includes that of the parent process.
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6
