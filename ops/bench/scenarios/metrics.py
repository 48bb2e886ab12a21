"""Add up five million runs of 200 task types over a month, and then read the numbers."""

import time
from collections.abc import Iterator
from functools import partial

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..sizes import milliseconds
from . import _web

ON_REQUEST = True
TYPES = 200
ROLL_UP = Measure("Add up a month of history", "runs/s")
READ = Measure("Read the numbers of five million runs", "ms", (Target(100, subject="/metrics"),))


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(system, imports=_web.IMPORTS) as site:
            token, count = site.call(_web.fill, 2).token, lab.scaled(5_000_000)
            site.call(fill, count)
            yield ROLL_UP.of("belfry", count / site.call(add_up, count))
            scrape = partial(_web.serve(site).get, "/metrics", Authorization=f"Bearer {token}")
            yield READ.of("/metrics", milliseconds(scrape, 9))
            for subject, value in site.call(read).items():
                yield READ.of(subject, value)


def fill(count: int) -> None:
    from django.db import connection

    from tasks_app.models import TaskRun

    from ._rows import multiply

    ended = f"now() - interval '30 days' * (1 - n::float8 / {count})"
    multiply(
        TaskRun,
        count,
        task_id="1000000000 + n",
        type=f"'shop.task' || mod(n, {TYPES})",
        status="CASE mod(n, 101) WHEN 0 THEN 'failed' ELSE 'succeeded' END",
        owner_id="NULL",
        duration="0.05",
        due_at=f"{ended} - interval '2 s'",
        started_at=ended,
        finished_at=ended,
    )
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")


def add_up(count: int) -> float:
    from tasks_app.observability.rollup import roll_up
    from tasks_app.operations.monitoring import statistics

    began = time.perf_counter()
    roll_up()
    seconds = time.perf_counter() - began
    if (counted := sum(numbers.runs for numbers in statistics.totals().values())) < count:
        raise RuntimeError(f"Only {counted:,} of {count:,} runs were counted.")
    return seconds


def read() -> dict[str, float]:
    from tasks_app.operations.monitoring.statistics import Period, by_type, over_time

    return {
        subject: max(milliseconds(partial(reader, period), 3) for period in Period)
        for subject, reader in (("all types", by_type), ("all types over time", over_time))
    }
