"""A task on an idle queue, while other queues drain backlogs of 10 ms tasks."""

import time
from collections.abc import Iterator

from ..figures import Figure, Measure, Target, percentile
from ..lab import Lab
from ..trial import Trial

MEASURES = {
    1: Measure("Start a task on an idle queue beside a busy one, p50", "ms", (Target(50),)),
    500: Measure("Start a task on an idle queue among 500 busy ones, p50", "ms", (Target(500),)),
}
BACKLOG = 10_000


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        for queues, measure in MEASURES.items():
            with lab.site(system) as site:
                trial = Trial(site)
                site.call(fill, backlog := trial.numbers(BACKLOG), queues)
                site.let_run(1)
                waits = []
                for number in trial.numbers(max(5, lab.scaled(30))):
                    sent = site.call(send, number)
                    waits.append((trial.wait_until_started(range(number, number + 1)) - sent) * 1000)
                    site.let_run(0.037)
                if site.ledger.all_started(backlog):
                    raise RuntimeError("The backlog ran out.")
                yield measure.of(system.name, percentile(waits, 50))


def fill(numbers: range, queues: int) -> None:
    from django.db import transaction

    from ..systems.belfry_app import tasks

    with transaction.atomic():
        for queue in range(queues):
            calls = ({"number": number, "seconds": 0.01} for number in numbers[queue::queues])
            tasks[0].using(queue=f"busy{queue}").enqueue_many(calls)


def send(number: int) -> float:
    from ..systems.belfry_app import tasks

    sent = time.monotonic()
    tasks[0].enqueue(number)
    return sent
