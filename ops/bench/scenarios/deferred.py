"""An urgent deferred task that comes due just after 300,000 others."""

import time
from collections.abc import Iterator

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

LATE = Measure("An urgent deferred task behind 300,000, late by", "ms", (Target(500),))
GAP_SECONDS = 0.05


def run(lab: Lab) -> Iterator[Figure]:
    for _ in lab.systems("belfry"):
        with lab.site() as site:
            trial = Trial(site)
            crowd, urgent = trial.numbers(lab.scaled(300_000)), trial.numbers(1)
            due = site.call(defer, crowd, urgent[0])
            yield LATE.of("belfry", (trial.wait_until_started(urgent) - due) * 1000)


def defer(crowd: range, urgent: int) -> float:
    """Return when the urgent task is due."""
    from datetime import timedelta

    from django.utils import timezone

    from ..systems.belfry_app import tasks

    seconds = 2 + len(crowd) / 40_000
    moment, due = timezone.now() + timedelta(seconds=seconds), time.monotonic() + seconds + GAP_SECONDS
    tasks[0].using(run_after=moment).enqueue_many({"number": number} for number in crowd)
    tasks[0].using(run_after=moment + timedelta(seconds=GAP_SECONDS), priority=10).enqueue(urgent)
    if timezone.now() > moment:
        raise RuntimeError("The tasks were due before they were stored.")
    return due
