"""Many schedules: defining them, firing them together, and what they cost while idle."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from statistics import median
from typing import Any

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..processes import Program
from ..site import Site, app
from ..systems import System

FEW = "belfry, 100 jobs"
DEFINE = Measure("Define 10,000 jobs", "s", (Target(5),))
BURST = Measure("Queue 10,000 due jobs of 100,000, during edits", "s", (Target(2), Target(1)))
BURST_RATE = Measure("Due jobs queued, within a minute of their slot", "jobs/s")
TICK = Measure("An idle tick with 100,000 jobs, median", "ms", (Target(1.25, times=FEW),))
BUSY = Measure("Time in idle ticks with 100,000 jobs, periodic work included", "ms a second")
MEMORY = Measure("An idle beat with 100,000 jobs (PSS)", "MB", (Target(1.05, times=FEW),))
LONE = Measure("From a lone job's slot to its start, worst of 10", "ms", (Target(100),))

PATIENCE = 60
EDIT_EVERY = 0.25
STOCK_BEAT = "django-celery-beat"


def run(lab: Lab) -> Iterator[Figure]:
    for chosen in lab.systems("belfry", "celery-django"):
        system = _with_schedules(chosen)
        with lab.site(system) as site:
            site.call(define_idle, range(100, 200))
            yield from idle(lab, site, f"{system.name}, 100 jobs")
            yield LONE.of(system.name, max(lone_delays(site, range(10))))
        with lab.site(system) as site:
            due, total = lab.scaled(10_000), lab.scaled(100_000)
            seconds = site.call(define_idle, range(due, 2 * due))
            yield DEFINE.of(system.name, seconds)
            site.call(define_idle, range(2 * due, total + due))
            yield from idle(lab, site, system.name)
            # Time to define them, and for the stock scheduler to load them.
            lead = 2 * seconds + (6 + lab.scaled(30) if system.name == STOCK_BEAT else 2)
            start_beat(site)
            queued, seconds = site.call(burst, range(due), lead, lab.scaled(PATIENCE))
            yield BURST_RATE.of(system.name, queued / seconds)
            if queued == due:
                yield BURST.of(system.name, seconds)
            elif system.name != STOCK_BEAT:
                raise RuntimeError(f"{queued:,} tasks were queued for {due:,} jobs.")


def _with_schedules(system: System) -> System:
    if system.name == "belfry":
        return replace(system, app=f"{__package__}._belfry_beat")
    settings = system.environment["DJANGO_SETTINGS_MODULE"].replace("celery_settings", "stock_beat_settings")
    environment = {"DJANGO_SETTINGS_MODULE": settings}
    return replace(system, name=STOCK_BEAT, app=f"{__package__}._stock_beat", environment=environment)


def start_beat(site: Site) -> Program:
    if site.system.name == STOCK_BEAT:
        scheduler = "django_celery_beat.schedulers:DatabaseScheduler"
        beat = site.start("celery", "-A", site.system.app, "beat", "--scheduler", scheduler)
    else:
        beat = site.start_beat()
    site.wait_until_quiet()
    return beat


def idle(lab: Lab, site: Site, subject: str) -> Iterator[Figure]:
    site.sql("ANALYZE")
    seconds = lab.scaled(20)
    beat = start_beat(site)
    site.let_run(seconds / 2)
    yield MEMORY.of(subject, beat.megabytes())
    site.stop(beat)
    ticks, elapsed = site.call(idle_ticks, seconds)
    yield TICK.of(subject, median(ticks) * 1000)
    yield BUSY.of(subject, sum(ticks) / elapsed * 1000)


def lone_delays(site: Site, numbers: range) -> list[float]:
    site.start_workers()
    start_beat(site)
    slots = site.call(define_one_after_another, numbers)
    site.wait_until(lambda: site.ledger.all_started(numbers), "the lone jobs")
    site.ledger.check_ran_once(numbers)
    return [
        (start - slot) * 1000 for start, slot in zip(site.ledger.start_times(numbers), slots, strict=True)
    ]


def _schedules() -> Any:
    return app()


def define_idle(numbers: range) -> float:
    """Return the seconds that it took."""
    began = time.monotonic()
    _schedules().define_idle(numbers)
    return time.monotonic() - began


def define_one_after_another(numbers: range) -> list[float]:
    """Return the slots by the monotonic clock. The stock scheduler looks for changes every five seconds."""
    now, monotonic = datetime.now(UTC), time.monotonic()
    delays = {number: 7 + 0.73 * index for index, number in enumerate(numbers)}
    _schedules().define_hourly({number: now + timedelta(seconds=delay) for number, delay in delays.items()})
    return [monotonic + delay for delay in delays.values()]


def idle_ticks(seconds: float) -> tuple[list[float], float]:
    """Tick as Celery's beat does. Return how long each tick took, and all of it."""
    scheduler, ticks = _schedules().scheduler(), []
    scheduler.tick()
    began = time.monotonic()
    while (before := time.monotonic()) < began + seconds:
        pause = scheduler.tick()
        ticks.append(time.monotonic() - before)
        time.sleep(max(pause, 0))
    return ticks, time.monotonic() - began


def burst(numbers: range, lead: float, patience: float) -> tuple[int, float]:
    """Let the jobs fall due together, while due and idle ones are edited. Return the count and the time."""
    slot, deadline = datetime.now(UTC) + timedelta(seconds=lead), time.monotonic() + lead
    _schedules().define_hourly(dict.fromkeys(numbers, slot))
    if time.monotonic() > deadline:
        raise RuntimeError("The slot passed before its jobs were defined.")
    time.sleep(max(deadline - time.monotonic() - EDIT_EVERY / 2, 0))
    edits = 0
    while (queued := app().unfinished()) < len(numbers) and time.monotonic() < deadline + patience:
        if time.monotonic() >= deadline + (edits - 0.5) * EDIT_EVERY:
            _schedules().edit(edits * 997 % len(numbers) + edits % 2 * len(numbers))
            edits += 1
        time.sleep(0.01)
    return queued, time.monotonic() - deadline
