"""CPU used by a worker and a beat that have nothing to do."""

from collections.abc import Iterator

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

CPU = Measure(
    "Idle CPU", "% of a core", tuple(Target(1, subject=f"belfry {name}") for name in ("worker", "beat"))
)


def run(lab: Lab) -> Iterator[Figure]:
    seconds = lab.scaled(20)
    for system in lab.systems("belfry"):
        with lab.site(system) as site:
            programs = {"belfry beat": site.start_beat(), "belfry worker": Trial(site).workers[0]}
            before = {name: program.cpu_seconds() for name, program in programs.items()}
            site.let_run(seconds)
            for name, program in programs.items():
                yield CPU.of(name, (program.cpu_seconds() - before[name]) / seconds * 100)
