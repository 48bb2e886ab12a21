"""Drain no-op tasks with Sentry, with OpenTelemetry, and with neither."""

from collections.abc import Iterator

from ..figures import Figure, Measure
from ..lab import Lab
from ..trial import Trial

DRAIN = Measure("Drain no-op tasks under an SDK", "tasks/s")
LOADS = {"no SDK": 100_000, "Sentry": 20_000, "Sentry with traces": 10_000, "OpenTelemetry": 20_000}


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        for sdk, load in LOADS.items():
            with lab.site(system, imports=[f"{__package__}._sdks"], BENCH_SDK=sdk) as site:
                yield DRAIN.of(f"belfry, {sdk}", Trial(site).drain(lab.scaled(load)))
