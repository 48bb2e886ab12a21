"""What large canvases leave in the database, and what a large body costs its caller."""

from collections.abc import Callable, Iterator
from typing import Any

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..site import Site
from ..trial import Trial
from .adopted import WITH, WITHOUT
from .memory import peak_megabytes

SIZE = 1000
BODY_BYTES = 200_000

CHAIN = Measure("Stored by a chain of 1,000", "MB", (Target(2, subject=WITH),))
CHORDS = Measure("Stored by two chords of 1,000 in a chain", "MB")
CALLER = Measure(
    "Peak of a caller that sends a chord of 1,000 with a body of 200 kB (RSS)",
    "MB",
    (Target(1.5, times=WITHOUT, subject=WITH),),
)
# The hot tables are empty again when a canvas is over.
KEPT = ("taskrun", "taskcanvas", "canvaspart", "sharedsignatures", "celeryresult")


def run(lab: Lab) -> Iterator[Figure]:
    size = lab.scaled(SIZE)
    for system in lab.systems(WITH):
        with lab.site(system) as site:
            trial = Trial(site)
            yield CHAIN.of(system.name, _growth(trial, send_chain, size))
            yield CHORDS.of(system.name, _growth(trial, send_chords, 2 * size + 2))
    for system in lab.systems(WITH, WITHOUT):
        with lab.site(system, **({} if system.name == WITH else {"BENCH_REDIS_RESULTS": "1"})) as site:
            site.call(send_large_body, size)
            yield CALLER.of(system.name, site.call(peak_megabytes))


def _growth(trial: Trial, send: Callable[[range], None], count: int) -> float:
    before = _megabytes(trial.site)
    trial.run(count, send)
    return _megabytes(trial.site) - before


def _megabytes(site: Site) -> float:
    """With the tables' indexes."""
    sizes = " + ".join(f"pg_total_relation_size('tasks_app_{table}')" for table in KEPT)
    return int(site.sql(f"SELECT {sizes}")[0][0]) / 1e6


def _calls(numbers: range) -> list[Any]:
    from ..systems.shop_app import task

    return [task.si(number) for number in numbers]


def send_chain(numbers: range) -> None:
    from celery import chain

    chain(_calls(numbers)).delay()


def send_chords(numbers: range) -> None:
    from celery import group

    first_body, second_body, *members = _calls(numbers)
    half = len(members) // 2
    (group(members[:half]) | first_body | group(members[half:]) | second_body).delay()


def send_large_body(size: int) -> None:
    from celery import chord

    from ..systems.shop_app import count

    chord(_calls(range(size)))(count.si(["." * BODY_BYTES]))
