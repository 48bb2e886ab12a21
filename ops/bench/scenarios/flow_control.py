"""Flow control: limits over 10,000 keys, order, fairness, one at a time, and how much of a rate is used."""

from collections.abc import Iterator
from statistics import fmean

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

KEYS, RATE = 10_000, 1_000
DRAINS = {
    "limits": Measure("Drain over 10,000 keys with a concurrency and a rate", "tasks/s", (Target(10_000),)),
    "ordered": Measure("Drain in order over 10,000 keys", "tasks/s", (Target(10_000),)),
    "fair": Measure("Drain fairly over 10,000 keys", "tasks/s", (Target(10_000),)),
    "max_running": Measure("Drain with max_running=1", "tasks/s", (Target(2_000),)),
}
RATE_USED = Measure("Starts under a rate of 1,000 a second", "tasks/s", (Target(0.95 * RATE),))


def run(lab: Lab) -> Iterator[Figure]:
    for _ in lab.systems("belfry"):
        with lab.site() as site:
            trial = Trial(site)
            for option, measure in DRAINS.items():
                yield measure.of("belfry", trial.drain(lab.scaled(50_000), enqueue, option=option))
            yield RATE_USED.of("belfry", rate_used(trial, seconds=lab.scaled(10)))


def rate_used(trial: Trial, seconds: int) -> float:
    numbers = trial.numbers(RATE * seconds)
    trial.site.call(enqueue, numbers, option="rate")
    trial.wait_until_finished(numbers)
    starts = sorted(trial.site.ledger.start_times(numbers))
    if min(later - earlier for earlier, later in zip(starts, starts[RATE:], strict=False)) < 0.99:
        raise RuntimeError("More tasks started within a second than the rate allows.")
    return (len(starts) - RATE) / (fmean(starts[-RATE:]) - fmean(starts[:RATE]))


def key(number: int) -> int:
    return number % KEYS


def enqueue(numbers: range, option: str) -> None:
    from tasks_app import Concurrency, Rate

    from ..systems.belfry_app import tasks

    work = tasks[0]
    limited = {
        "limits": work.using(limits=[Concurrency(5, key=key), Rate(10, "1s", key=key)]),
        "ordered": work.using(ordered=key),
        "fair": work.using(fair=key),
        "max_running": work.using(max_running=1),
        "rate": work.using(limits=[Rate(RATE, "1s")]),
        "held": work.using(limits=[Rate(1, "1d", key=key)]),
    }
    limited[option].enqueue_many({"number": number} for number in numbers)
