"""With a millisecond added to each round trip to the database."""

from collections.abc import Iterator

from .. import client
from ..figures import Figure, Measure, Target, percentile
from ..lab import Lab
from ..trial import Trial

DRAIN = Measure("Drain no-op tasks, the database 1 ms away", "tasks/s")
START = Measure("Enqueue to start, p50, the database 1 ms away", "ms", (Target(1, times="pgqueuer-*"),))
SINGLE = Measure("Enqueue one at a time, the database 1 ms away", "tasks/s")


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry", "pgqueuer-1000"):
        with lab.site(system, distant=True) as site:
            trial = Trial(site)
            yield START.of(system.name, percentile(trial.latencies(max(20, lab.scaled(60))), 50))
            yield DRAIN.of(system.name, trial.drain(lab.scaled(system.load)))
            numbers = trial.numbers(lab.scaled(500))
            with trial.paused():
                seconds = site.call(client.enqueue_each, numbers)
            trial.wait_until_finished(numbers)
            yield SINGLE.of(system.name, len(numbers) / seconds)
