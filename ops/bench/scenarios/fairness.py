"""One slow task among quick ones, and slow tasks on idle processes."""

import time
from collections.abc import Iterator

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..site import app
from ..trial import Trial

DELAY = Measure("Longest wait among 1,000 quick tasks and one of 10 s", "s", (Target(1),))
SPREAD = Measure("Finish 8 tasks of 1 s on 8 idle processes", "s", (Target(1.5),))


def run(lab: Lab) -> Iterator[Figure]:
    # The slow tasks are of the type that the warm-up has shown to be quick, which is the hard case.
    for system in lab.systems("belfry"):
        with lab.site(system) as site:
            trial = Trial(site)
            numbers = trial.numbers(1_001)
            began = time.monotonic()
            site.call(enqueue_with_one_slow, numbers)
            yield DELAY.of(system.name, trial.wait_until_started(numbers) - began)
        with lab.site(system) as site:
            trial = Trial(site, processes=8)
            numbers = trial.numbers(8)
            began = time.monotonic()
            site.call(client.enqueue_many, numbers, seconds=1)
            yield SPREAD.of(system.name, trial.wait_until_finished(numbers) - began)


def enqueue_with_one_slow(numbers: range) -> None:
    app().enqueue_many({"number": number, "seconds": 10 * (number == numbers[10])} for number in numbers)
