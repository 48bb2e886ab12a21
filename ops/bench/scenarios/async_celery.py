"""Drain Celery tasks that wait 50 ms: as `async def` with Belfry, and on each of Celery's own pools."""

from collections.abc import Iterator
from dataclasses import replace

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..systems import System
from ..trial import Trial

WITH, WITHOUT = "shop-belfry", "shop-celery"
APP = "ops.bench.systems.waiting_shop_app"
WORKER = f"celery -A {APP} worker --without-gossip --without-mingle --without-heartbeat"

DRAIN = Measure(
    "Drain Celery tasks that wait 50 ms, with acks_late",
    "tasks/s",
    (Target(8000, subject=WITH), Target(3, times=f"{WITHOUT}-*", subject=WITH)),
)

# Each pool's workers on two cores, and about as many tasks as they drain in three seconds.
POOLS = {
    "gevent": ([f"{WORKER} -P gevent -c 500 --prefetch-multiplier 4 -n w{n}" for n in range(2)], 6000),
    "threads": ([f"{WORKER} -P threads -c 200 --prefetch-multiplier 8 -n w{n}" for n in range(2)], 6000),
    "prefork": ([f"{WORKER} -c 64 --prefetch-multiplier 8"], 3000),
}


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems(WITH):
        yield _drain(lab, system, WITH, [f"{WORKER} -c 2"], 30_000)
    for system in lab.systems(WITHOUT):
        for pool, (workers, load) in POOLS.items():
            yield _drain(lab, system, f"{WITHOUT}-{pool}", workers, load)


def _drain(lab: Lab, shop: System, name: str, workers: list[str], load: int) -> Figure:
    with lab.site(replace(shop, name=name, app=APP, workers=lambda _: workers)) as site:
        return DRAIN.of(name, Trial(site).drain(lab.scaled(load), seconds=0.05))
