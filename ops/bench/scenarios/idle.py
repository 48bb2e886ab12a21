"""CPU used by a worker and a beat that have nothing to do, and by the database for that worker."""

from collections.abc import Callable, Iterator

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..site import Site
from ..trial import Trial

CPU = Measure(
    "Idle CPU",
    "% of a core",
    (Target(0.8, subject="belfry worker"), Target(1, subject="belfry beat"), Target(0.4, subject="database")),
)


def run(lab: Lab) -> Iterator[Figure]:
    seconds = lab.scaled(10)
    for system in lab.systems("belfry"):
        with lab.site(system) as site:
            worker = Trial(site).workers[0]
            clocks = {"belfry worker": worker.cpu_seconds, "database": lab.database_cpu_seconds}
            yield from measure(site, clocks, seconds)
            site.stop(worker)
            beat = site.start_beat()
            site.wait_until_quiet()
            yield from measure(site, {"belfry beat": beat.cpu_seconds}, seconds)


def measure(site: Site, clocks: dict[str, Callable[[], float]], seconds: float) -> Iterator[Figure]:
    before = {name: clock() for name, clock in clocks.items()}
    site.let_run(seconds)
    for name, clock in clocks.items():
        yield CPU.of(name, (clock() - before[name]) / seconds * 100)
