"""What limits cost: tasks held back, refilling a freed place, and many names."""

from collections.abc import Iterator
from itertools import pairwise

from .. import client
from ..figures import Figure, Measure, Target, percentile
from ..lab import Lab
from ..site import Site
from ..trial import Trial

HELD = Measure(
    "Drain beside 100,000 tasks held back by a limit", "tasks/s", (Target(0.9, times="belfry, none held"),)
)
REFILL = Measure("Refill a freed place, p95", "ms", (Target(50),))
NAMES = Measure(
    "Drain no-op tasks limited over 100 names", "tasks/s", (Target(1, times="celery-prefork, no limit"),)
)


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        for subject, held in ("belfry", lab.scaled(100_000)), ("belfry, none held", 0):
            with lab.site() as site:
                # The usual load lasts two seconds, in which one vacuum more or less makes 5%.
                yield HELD.of(subject, drain_beside_held(site, held, lab.scaled(3 * system.load)))
        with lab.site() as site:
            trial = Trial(site)
            yield REFILL.of("belfry", percentile(refill_times(trial), 95))
            yield NAMES.of("belfry", trial.drain(lab.scaled(10_000), enqueue_limited, names=100))
    for system in lab.systems("celery-prefork"):
        with lab.site(system) as site:
            yield NAMES.of("celery-prefork, no limit", Trial(site).drain(lab.scaled(system.load)))


def drain_beside_held(site: Site, held: int, count: int) -> float:
    trial = Trial(site, processes=3)  # The third sleeps in the task that fills the limit.
    holder = trial.numbers(1)
    site.call(enqueue_limited, holder, seconds=3_600)
    trial.wait_until_started(holder)

    waiting, behind = trial.numbers(held), trial.numbers(200)
    site.call(enqueue_limited, waiting)
    site.call(client.enqueue_many, behind)
    trial.wait_until_started(behind)
    site.wait_until_quiet()

    numbers = trial.numbers(count)
    with trial.paused():
        site.call(client.enqueue_many, numbers)
    rate = trial.start_rate(numbers)
    if any(site.ledger.start_times(waiting)):
        raise RuntimeError("A task ran although its limit was full.")
    return rate


def refill_times(trial: Trial) -> list[float]:
    seconds = 0.02
    numbers = trial.numbers(50)
    trial.site.call(enqueue_limited, numbers, seconds=seconds)
    trial.wait_until_finished(numbers)
    starts = sorted(trial.site.ledger.start_times(numbers))
    return [(later - earlier - seconds) * 1000 for earlier, later in pairwise(starts)]


def enqueue_limited(numbers: range, names: int = 1, seconds: float = 0) -> None:
    from ..systems.belfry_app import tasks

    for name in range(names):
        limited = tasks[1].using(name=f"name-{name}", max_running=1)
        limited.enqueue_many({"number": number, "seconds": seconds} for number in numbers[name::names])
