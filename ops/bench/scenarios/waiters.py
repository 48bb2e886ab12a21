"""How soon 5,000 coroutines in one process hear that their tasks have ended."""

from collections.abc import Iterator

from ..figures import Figure, Measure, Target, percentile
from ..lab import Lab

SPREAD = Measure("From a task's last line to its waiter, 1,000 ends a second, p99", "ms", (Target(100),))
USUAL = Measure("From a task's last line to its waiter, 1,000 ends a second, p50", "ms")
AT_ONCE = Measure("From a task's last line to its waiter, when all end at once, p99", "ms")


def run(lab: Lab) -> Iterator[Figure]:
    count = lab.scaled(5000)
    for system in lab.systems("belfry"):
        with lab.site(system, imports=[f"{__package__}._waiters"]) as site:
            site.start_workers()
            site.wait_until_quiet()
            delays = site.call(_delays, count, count / 1000)
            yield SPREAD.of(system.name, percentile(delays, 99))
            yield USUAL.of(system.name, percentile(delays, 50))
            yield AT_ONCE.of(system.name, percentile(site.call(_delays, count, 0), 99))


def _delays(count: int, over_seconds: float) -> list[float]:
    from ._waiters import delays

    return delays(count, over_seconds)
