"""Tasks that arrive at random, 100 a second: on Redis, with no broker, 1 ms away and behind PgBouncer."""

from collections.abc import Iterator
from typing import Any

from .. import client
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..systems import System
from ..trial import Trial
from . import _loads
from ._loads import NO_BROKER, Load

RATE, SECONDS = 100, 5
PGQUEUER, CELERY, SHOP = "pgqueuer-100", "celery-prefork", "shop-belfry"


def _targets(bound: float, times: str, name: str = "belfry") -> tuple[Target, ...]:
    return Target(bound, times, name), Target(bound, times, f"{name}, no broker")


P50 = Measure("A task starts, p50", "ms", _targets(0.7, PGQUEUER))
P99 = Measure("A task starts, p99", "ms", _targets(1, PGQUEUER))
CPU = Measure("The database's CPU for each task", "ms", _targets(0.5, PGQUEUER))
WAL = Measure("WAL for each task", "bytes")
CALL = Measure("A Celery call starts, p50", "ms", _targets(1.5, CELERY, SHOP))
DISTANT = Measure("A task starts with the database 1 ms away, p50", "ms", (Target(1, PGQUEUER),))
POOLED = Measure("A task starts behind PgBouncer with no broker, p50", "ms", (Target(50),))
DISK = Measure("A successful task leaves on disk", "bytes", (Target(1010, subject=SHOP),))
HISTORY = Measure("Of that, its row in the history", "bytes")
DISK_TASKS = 2000


def run(lab: Lab) -> Iterator[Figure]:
    for subject, system, environment in _with_and_without_broker(lab, "belfry", PGQUEUER):
        load = _load(lab, system, SECONDS, **environment)
        yield from (each.of(subject, value) for each, value in zip((P50, P99, CPU, WAL), load, strict=True))
    for subject, system, environment in _with_and_without_broker(lab, SHOP, CELERY):
        yield CALL.of(subject, _load(lab, system, SECONDS / 2, **environment).p50)
    for system in lab.systems("belfry", PGQUEUER):
        yield DISTANT.of(system.name, _load(lab, system, SECONDS / 2, distant=True).p50)
    for system in lab.systems("belfry"):
        yield POOLED.of(system.name, _load(lab, system, SECONDS / 2, pooled=True, **NO_BROKER).p50)
    for system in lab.systems("belfry", SHOP):
        in_all, in_history = _growth_on_disk(lab, system)
        yield from (DISK.of(system.name, in_all), HISTORY.of(system.name, in_history))


def _growth_on_disk(lab: Lab, system: System) -> list[float]:
    """The bytes by which all tables grow for each task, and the history alone, with their indexes.

    The database is new, so the first includes the room that dead rows take until the worker has vacuumed.
    """
    size = """SELECT sum(pg_total_relation_size(relid)), pg_total_relation_size('tasks_app_taskrun')
              FROM pg_stat_user_tables"""
    with lab.site(system) as site:
        trial = Trial(site)
        [before] = site.sql(size)
        site.call(client.enqueue_at_random, numbers := trial.numbers(DISK_TASKS), RATE, together=False)
        trial.wait_until_finished(numbers)
        [after] = site.sql(size)
    return [float(new - old) / DISK_TASKS for old, new in zip(before, after, strict=True)]


def _with_and_without_broker(lab: Lab, ours: str, peer: str) -> Iterator[tuple[str, System, dict[str, str]]]:
    for system in lab.systems(ours, peer):
        yield system.name, system, {}
        if system.name == ours:
            yield f"{ours}, no broker", system, NO_BROKER


def _load(lab: Lab, system: System, seconds: float, **options: Any) -> Load:
    with lab.site(system, **options) as site:
        return _loads.apply(lab, Trial(site), RATE, seconds)
