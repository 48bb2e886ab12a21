"""Enqueue and drain at once for five minutes."""

import time
from collections import Counter
from collections.abc import Iterator

from .. import client, ledger
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

ON_REQUEST = True

BATCH = 1_000
BACKLOG = 20_000
RATE = Measure(
    "Enqueue and drain at once", "tasks/s", (Target(0.85, "belfry, minute 1", "belfry, minute 5"),)
)
MEMORY = Measure("Worker memory under load", "MB", (Target(1.1, "belfry, minute 1", "belfry, minute 5"),))
# The table starts empty, and may take the first minute to reach its working size.
TABLE = Measure("Peak size of the hot table", "MB", (Target(1.25, "belfry, minute 2", "belfry, minute 5"),))


def run(lab: Lab) -> Iterator[Figure]:
    minute = 60 * lab.scale
    for system in lab.systems("belfry"):
        with lab.site(system) as site:
            trial = Trial(site)
            table = site.call(hot_table)
            began = time.monotonic()
            producer = site.submit(produce, trial.issued, began + 5 * minute)
            for number in range(1, 6):
                sizes: list[int] = []
                while not sizes or time.monotonic() < began + number * minute:
                    site.let_run(minute / 20)
                    sizes.append(site.sql(f"SELECT pg_total_relation_size('{table}')")[0][0])
                yield MEMORY.of(f"belfry, minute {number}", trial.workers[0].megabytes())
                yield TABLE.of(f"belfry, minute {number}", max(sizes) / 1e6)

            numbers = trial.numbers(producer.get())
            trial.wait_until_finished(numbers)
            started = Counter(int((at - began) // minute) + 1 for at in site.ledger.start_times(numbers))
            for number in range(1, 6):
                yield RATE.of(f"belfry, minute {number}", started[number] / minute)


def hot_table() -> str:
    from tasks_app.models import WorkerTask

    return WorkerTask._meta.db_table


def produce(first: int, deadline: float) -> int:
    """Enqueue as fast as the workers keep up, and return how many."""
    runs = ledger.current().runs
    number = first
    while time.monotonic() < deadline:
        if number - BACKLOG < first or runs[number - BACKLOG]:
            client.enqueue_many(range(number, number + BATCH))
            number += BATCH
        else:
            time.sleep(0.005)
    return number - first
