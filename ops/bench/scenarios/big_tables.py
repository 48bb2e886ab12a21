"""Drain beside a million waiting tasks, a million future tasks and five million runs."""

from collections.abc import Iterator
from datetime import timedelta

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

DRAIN = Measure("Drain beside big tables", "tasks/s", (Target(0.8, times="belfry, small tables"),))
# Far above the ids that this scenario's real tasks get.
FIRST_COPY = 10**9


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        for subject, million in ("belfry", lab.scaled(1_000_000)), ("belfry, small tables", 0):
            with lab.site(system) as site:
                trial = Trial(site)
                if million:
                    site.call(fill, trial.numbers(1)[0], million)
                numbers = trial.numbers(lab.scaled(system.load))
                with trial.paused():
                    site.call(client.enqueue_many, numbers)
                    site.call(client.enqueue_many, trial.numbers(million))
                yield DRAIN.of(subject, trial.start_rate(numbers))


def fill(number: int, million: int) -> None:
    from django.db import connection

    from tasks_app.models import FutureTask, TaskRun
    from tasks_app.observability.rollup import roll_up

    from ..systems.belfry_app import tasks
    from ._rows import multiply

    tasks[0].using(run_after=timedelta(days=1)).enqueue(number)
    multiply(FutureTask, million, id=f"{FIRST_COPY} + n")
    multiply(TaskRun, 5 * million, task_id=f"{2 * FIRST_COPY} + n")
    # Otherwise the drain would pay for the fill.
    roll_up()
    with connection.cursor() as cursor:
        cursor.execute("VACUUM ANALYZE")
        cursor.execute("CHECKPOINT")
