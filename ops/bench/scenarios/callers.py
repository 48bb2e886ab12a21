"""32 callers who each enqueue a task in a transaction, with the rings and without."""

import os
import time
from collections.abc import Iterator
from contextlib import nullcontext
from statistics import median
from unittest.mock import patch

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab

CALLERS, TURNS = 32, 2
WITH, WITHOUT = "belfry", "belfry, no rings"
# The same, but for the noise between two timings.
COMMITS = Measure("32 callers enqueue in transactions", "commits/s", (Target(0.95, WITHOUT),))


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(system) as site:
            # It hears every ring, but serves another queue, so that it leaves the cores to the callers.
            site.start("celery", "-A", "scheduler_project", "worker", "-c", "1", "-Q", "other")
            site.wait_until(lambda: site.sql("SELECT 1 FROM tasks_app_worker"), "the worker to start")
            site.wait_until_quiet()
            rates: dict[str, list[float]] = {WITH: [], WITHOUT: []}
            for subject in [*rates] * TURNS:
                rates[subject].append(site.call(commit_rate, 1.5 * lab.scale, rings=subject == WITH))
            for subject, each in rates.items():
                yield COMMITS.of(subject, median(each))


def commit_rate(seconds: float, *, rings: bool) -> float:
    from django.db import connection

    before = client.unfinished()
    connection.close()
    begin = time.monotonic() + 0.6  # All have connected by then.
    with nullcontext() if rings else patch("tasks_app.engine.rings.wakeups.ring", lambda queue: None):
        callers = [_fork_caller(begin, begin + seconds) for _ in range(CALLERS)]
    if sum(os.waitpid(pid, 0)[1] for pid in callers):
        raise RuntimeError("A caller has failed.")
    return (client.unfinished() - before) / seconds


def _fork_caller(begin: float, end: float) -> int:
    from django.db import connection, transaction

    if pid := os.fork():
        return pid
    status = 1
    try:
        connection.ensure_connection()
        time.sleep(max(begin - time.monotonic(), 0))
        while time.monotonic() < end:
            with transaction.atomic():
                client.enqueue_each(range(1))
        status = 0
    finally:
        os._exit(status)
