"""Drain tasks that wait: coroutines, threads, and real HTTP calls."""

import json
import resource
from collections.abc import Iterator
from typing import Any

from tests.support.servers import HOST, free_port, is_listening

from .. import client
from ..bodies import THREADS
from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..trial import Trial

COROUTINES = 2000
PGQUEUER, DRAMATIQ = "pgqueuer-*", "dramatiq-threads"

WAITING = Measure("Drain coroutines that wait 50 ms", "tasks/s", (Target(2, times=PGQUEUER),))
EMPTY = Measure("Drain empty coroutines", "tasks/s", (Target(1.5, times=PGQUEUER),))
THREADED = Measure(
    "Drain functions that wait 50 ms, on 200 threads a process",
    "tasks/s",
    (Target(1.3, times=DRAMATIQ), Target(6400)),
)
AIOHTTP = Measure("Drain HTTP calls of 50 ms, with aiohttp", "tasks/s", (Target(1, times=PGQUEUER),))
URLLIB3 = Measure(
    "Drain HTTP calls of 50 ms, with urllib3 on threads", "tasks/s", (Target(1, times=DRAMATIQ),)
)
SLOT = Measure("Memory of a slot whose coroutine waits", "kB", (Target(20),))

# The measure, the peer, the body, how many at once in a process of Belfry's, the load, and the arguments.
LOADS: list[tuple[Measure, str, str, int, int, dict[str, Any]]] = [
    (WAITING, PGQUEUER, "wait", COROUTINES, 80_000, {"seconds": 0.05}),
    (EMPTY, PGQUEUER, "wait", COROUTINES, 80_000, {}),
    (THREADED, DRAMATIQ, "work", THREADS, 15_000, {"seconds": 0.05}),
    (AIOHTTP, PGQUEUER, "get_async", 500, 20_000, {}),
    (URLLIB3, DRAMATIQ, "get", THREADS, 8_000, {}),
]


def run(lab: Lab) -> Iterator[Figure]:
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    for measure, peer, body, per_process, load, arguments in LOADS:
        for system in lab.systems("belfry", peer):
            port = free_port()
            with lab.site(system, BENCH_URL=f"http://{HOST}:{port}", **_running(body, per_process)) as site:
                if body.startswith("get"):
                    site.start("ops.bench.slow_server", str(port))
                    site.wait_until(lambda port=port: is_listening(port), "the server to listen")
                yield measure.of(system.name, Trial(site).drain(lab.scaled(load), **arguments))
    for system in lab.systems("belfry"):
        with lab.site(system, **_running("wait", 10_000)) as site:
            trial = Trial(site, processes=1)
            before, numbers = trial.workers[0].megabytes(), trial.numbers(10_000)
            site.call(client.enqueue_many, numbers, seconds=60)
            trial.wait_until_started(numbers)
            yield SLOT.of(system.name, (trial.workers[0].megabytes() - before) * 1000 / len(numbers))


def _running(body: str, per_process: int) -> dict[str, str]:
    return {"BENCH_BODY": body, "BENCH_OPTIONS": json.dumps({"per_process": per_process})}
