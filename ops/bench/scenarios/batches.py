"""A batch of a million beside plain tasks, and `flow.map` beside a Celery chord."""

import time
from collections.abc import Iterator

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial
from .memory import peak_megabytes

DRAIN = Measure("Drain a batch of a million no-op tasks", "tasks/s", (Target(0.7, times="belfry, plain"),))
# The same, but for the noise between two readings.
WORKER = Measure("A worker after that batch (PSS)", "MB", (Target(1.1, times="belfry, after a tenth"),))
CALLER = Measure("Peak while enqueueing that batch (RSS)", "MB", (Target(200),))
MAP = Measure(
    "Map 10,000 calls, from the call to the results", "calls/s", (Target(3, times="chords-on-redis"),)
)


def run(lab: Lab) -> Iterator[Figure]:
    million, calls = lab.scaled(1_000_000), lab.scaled(10_000)
    for system in lab.systems("belfry"):
        with lab.site(system) as site:
            yield DRAIN.of("belfry, plain", Trial(site).drain(million, client.enqueue_many))
        with lab.site(system) as site:
            trial = Trial(site)
            for subject, count in ("belfry, after a tenth", million // 10), ("belfry", million):
                rate = trial.drain(count, enqueue_batch)
                site.call(check_last_batch, count)
                yield WORKER.of(subject, sum(worker.megabytes() for worker in trial.workers))
            yield DRAIN.of("belfry", rate)
            yield CALLER.of("belfry", site.call(peak_megabytes))
        with lab.site(system, imports=[f"{__package__}._batches"]) as site:
            numbers = Trial(site).numbers(calls)
            yield MAP.of("belfry", calls / site.call(time_map, numbers))
            site.ledger.check_ran_once(numbers)
    for system in lab.systems("chords-on-redis"):
        with lab.site(system) as site:
            numbers = Trial(site).numbers(calls)
            yield MAP.of(system.name, calls / site.call(time_chord, numbers))
            site.ledger.check_ran_once(numbers)


def enqueue_batch(numbers: range) -> None:
    from tasks_app import Batch

    from ..systems.belfry_app import tasks

    with Batch("bench") as batch:
        tasks[0].using(batch=batch).enqueue_many({"number": number} for number in numbers)


def check_last_batch(count: int) -> None:
    from tasks_app import Batch
    from tasks_app.models import TaskBatch

    if (counts := Batch.get(TaskBatch.objects.latest("id").pk).wait(10, progress=False)).succeeded != count:
        raise RuntimeError(f"A batch of {count:,} ended with {counts}.")


def time_map(numbers: range) -> float:
    from ._batches import mapping

    began = time.monotonic()
    if (count := mapping.start({"numbers": [numbers.start, numbers.stop]}).wait(120)) != len(numbers):
        raise RuntimeError(f"A map of {len(numbers):,} calls gave {count:,} results.")
    return time.monotonic() - began


def time_chord(numbers: range) -> float:
    from celery import chord

    from ..systems.celery_app import count_results, tasks

    began = time.monotonic()
    result = chord([tasks[0].s(number) for number in numbers], count_results.s()).delay()
    # Following its parents, Celery looks through all the members again after each one's result.
    if (count := result.get(600, interval=0.01, follow_parents=False)) != len(numbers):
        raise RuntimeError(f"A chord of {len(numbers):,} calls gave {count:,} results.")
    return time.monotonic() - began
