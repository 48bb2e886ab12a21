"""Drain tasks that must not start twice, and atomic ones."""

import json
from collections.abc import Iterator

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

ONCE = Measure('Drain tasks with on_crash="fail"', "tasks/s", (Target(4, times="celery-*"),))
ATOMIC = Measure("Drain empty atomic tasks", "tasks/s", (Target(1.2, times="celery-*"),))
INSERT = Measure("Drain atomic tasks with one INSERT", "tasks/s", (Target(1.2, times="celery-*"),))


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry", "celery-prefork"):
        with lab.site(system, BENCH_OPTIONS=json.dumps({"on_crash": "fail"})) as site:
            yield ONCE.of(system.name, Trial(site).drain(lab.scaled(min(system.load, 20_000))))
    for measure, body in (ATOMIC, "work"), (INSERT, "insert"):
        for system in lab.systems("belfry", "celery-django"):
            with lab.site(system, BENCH_BODY=body, BENCH_OPTIONS=json.dumps({"atomic": True})) as site:
                site.sql("CREATE TABLE numbers (number bigint)")
                yield measure.of(system.name, Trial(site).drain(lab.scaled(4000)))
