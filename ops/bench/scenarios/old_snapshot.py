"""Draining while an old snapshot, like pg_dump's, keeps the rows of 800,000 finished tasks in the table."""

from collections.abc import Iterator

import psycopg

from ..figures import Figure, Measure, Target, percentile
from ..lab import Lab
from ..trial import Trial
from .flow_control import enqueue

USUAL = "belfry, no snapshot"
DRAIN = Measure("Drain under an old snapshot", "tasks/s", (Target(1 / 3, times=USUAL),))
LIMITED = Measure("Drain with max_running=1 under an old snapshot", "tasks/s", (Target(1 / 3, times=USUAL),))
START = Measure("Enqueue to start under an old snapshot, p50", "ms", (Target(3, times=USUAL),))


def run(lab: Lab) -> Iterator[Figure]:
    for _ in lab.systems("belfry"):
        with lab.site() as site, psycopg.connect(site.environment["DATABASE_URL"]) as dump:
            trial = Trial(site)
            yield from measure(lab, trial, USUAL)
            dump.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            dump.execute("SELECT count(*) FROM tasks_app_taskrun")
            for _ in range(8):
                trial.run(lab.scaled(100_000))
            yield from measure(lab, trial, "belfry")


def measure(lab: Lab, trial: Trial, subject: str) -> Iterator[Figure]:
    yield START.of(subject, percentile(trial.latencies(60), 50))
    yield DRAIN.of(subject, trial.drain(lab.scaled(100_000)))
    yield LIMITED.of(subject, trial.drain(lab.scaled(20_000), enqueue, option="max_running"))
