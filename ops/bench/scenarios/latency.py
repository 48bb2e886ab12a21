"""From enqueue to start on an idle system, and on Belfry just after a million tasks."""

from collections.abc import Iterator

from ..figures import Figure, Measure, Target, percentile
from ..lab import Lab
from ..trial import Trial

AFTER = "belfry after a million"
TARGETS = (Target(1.5, times="pgqueuer-*"), Target(1.5, times="pgqueuer-*", subject=AFTER))
MEASURES = {
    50: Measure("Enqueue to start, p50", "ms", (Target(1, times="pgqueuer-*"), TARGETS[1])),
    95: Measure("Enqueue to start, p95", "ms", TARGETS),
}


def run(lab: Lab) -> Iterator[Figure]:
    samples = max(20, lab.scaled(200))
    peers = ("pgqueuer-100", "huey", "dramatiq", "procrastinate", "celery-solo", "celery-prefork")
    for system in lab.systems("belfry", *peers):
        with lab.site(system) as site:
            trial = Trial(site)
            yield from summarise(system.name, trial.latencies(samples))
            if system.name == "belfry":
                trial.run(lab.scaled(1_000_000))
                yield from summarise(AFTER, trial.latencies(samples))


def summarise(subject: str, latencies: list[float]) -> Iterator[Figure]:
    for percent, measure in MEASURES.items():
        yield measure.of(subject, percentile(latencies, percent))
