"""Five-step workflows beside Celery's chains, and finding one job among a million."""

import random
import time
from collections.abc import Iterator
from statistics import median

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

STEPS = 5
LOOK_UPS = 2000
FILL_ROWS = 10_000
IMPORTS = [f"{__package__}._workflows"]

COMPLETE = Measure("Complete five-step no-op workflows", "workflows/s", (Target(2, times="celery-results"),))
# The same, but for the noise between two timings.
FIND = Measure("find_job among a million documents", "ms", (Target(1.2, times="belfry, a thousand"),))


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site(system, imports=IMPORTS) as site:
            count = lab.scaled(5000)
            rate = Trial(site).drain(count * STEPS, start_workflows) / STEPS
            [(done,)] = site.sql("SELECT count(*) FROM tasks_app_workflowrun WHERE status = 'done'")
            if done != count:
                raise RuntimeError(f"Of {count:,} workflows, {done:,} are done.")
            yield COMPLETE.of("belfry", rate)
        with lab.site(system, imports=IMPORTS) as site:
            stored = 0
            for subject, size in ("belfry, a thousand", 1000), ("belfry", max(lab.scaled(1_000_000), 1000)):
                site.call(store_orders, range(stored, size))
                stored = size
                site.sql("VACUUM ANALYZE")
                site.sql("CHECKPOINT")
                yield FIND.of(subject, site.call(time_look_ups, size))
    for system in lab.systems("celery-results"):
        with lab.site(system) as site:
            yield COMPLETE.of(system.name, Trial(site).drain(lab.scaled(500) * STEPS, start_chains) / STEPS)


def start_workflows(numbers: range) -> None:
    from ._workflows import workflow

    workflow.start_many({"first": first} for first in numbers[::STEPS])


def start_chains(numbers: range) -> None:
    from celery import chain

    from ..systems.celery_app import tasks

    for first in numbers[::STEPS]:
        chain(tasks[index].si(first + index) for index in range(STEPS)).delay()


def store_orders(numbers: range) -> None:
    from tasks_app.workflows import messages
    from tasks_app.workflows.running.changes import changing_runs

    from ._workflows import orders

    orders.find_job("by_order", -1)  # The view's first use indexes what is there, and is not what is timed.
    for start in range(0, len(numbers), FILL_ROWS):
        documents = {
            messages.digest(number): {"meta": {}, "data": {"command": "order", "options": {"order": number}}}
            for number in numbers[start : start + FILL_ROWS]
        }
        with changing_runs() as changes:
            changes.create(orders.jobqueue_db, documents)


def time_look_ups(size: int) -> float:
    """The median, in milliseconds, for orders chosen at random."""
    from ._workflows import orders

    times = []
    for number in random.Random(0).choices(range(size), k=LOOK_UPS):
        began = time.perf_counter()
        found = orders.find_job("by_order", number)
        times.append((time.perf_counter() - began) * 1000)
        if not found or found["message"]["data"]["options"]["order"] != number:
            raise RuntimeError(f"Order {number} was not found.")
    return median(times)
