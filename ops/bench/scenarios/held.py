"""What a million tasks cost the others while 10,000 keys hold them."""

from collections.abc import Iterator

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial
from .flow_control import enqueue

HELD = Measure("Drain beside a million held tasks", "tasks/s", (Target(0.9, times="belfry, none held"),))
READY = "SELECT 1 FROM tasks_app_workertask WHERE lock_token IS NULL AND NOT parked LIMIT 1"


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site() as site:
            trial, count = Trial(site), lab.scaled(3 * system.load)
            yield HELD.of("belfry, none held", plain_rate(trial, count))
            site.call(enqueue, trial.numbers(lab.scaled(1_000_000)), option="held")
            site.wait_until(lambda: not site.sql(READY), "the tasks to be held", timeout=600, interval=0.5)
            site.sql("VACUUM tasks_app_workertask")
            site.sql("CHECKPOINT")
            yield HELD.of("belfry", plain_rate(trial, count))


def plain_rate(trial: Trial, count: int) -> float:
    numbers = trial.numbers(count)
    with trial.paused():
        trial.site.call(client.enqueue_many, numbers)
    return trial.start_rate(numbers)
