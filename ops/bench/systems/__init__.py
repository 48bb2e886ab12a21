"""The systems under comparison. Each module here is both a system's task module and its `App`."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

TYPES = 10
Call = dict[str, Any]


def types_in_use() -> int:
    return int(os.environ.get("BENCH_TYPES", 1))


class App(Protocol):
    def install(self) -> None:
        """Create the tables, if there are any."""

    def enqueue_many(self, calls: Iterable[Call], kind: int = 0) -> None:
        """Enqueue calls of `work`, under the type numbered `kind`, in the system's fastest way."""

    def enqueue_each(self, numbers: Iterable[int]) -> None:
        """Enqueue each task by itself, before taking the next number."""

    def unfinished(self) -> int:
        """How many tasks the system still holds."""


@dataclass(frozen=True)
class System:
    name: str
    app: str
    workers: Callable[[int], list[str]]  # The `python -m` commands that make up so many worker processes.
    load: int  # About as many no-op tasks as it drains in three seconds.
    uses_postgres: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)


def _pgqueuer(batch: int) -> System:
    app = f"{__name__}.pgqueuer_app"
    return System(f"pgqueuer-{batch}", app, lambda count: [f"{app} {batch}"] * count, 60_000, True)


def _dbos(at_once: int) -> System:
    app = f"{__name__}.dbos_app"
    return System(f"dbos-{at_once}", app, lambda count: [f"{app} {at_once}"] * count, 1_000, True)


def _celery(name: str, pool: str, load: int, **environment: str) -> System:
    app = f"{__name__}.celery_app"
    worker = f"celery -A {app} worker --without-gossip --without-mingle --without-heartbeat --pool {pool}"

    def workers(count: int) -> list[str]:
        return [f"{worker} -n w{n}" for n in range(count)] if pool == "solo" else [f"{worker} -c {count}"]

    return System(name, app, workers, load, "BENCH_RESULTS" in environment, environment)


def _shop(name: str, load: int, **environment: str) -> System:
    app = f"{__name__}.shop_app"
    worker = f"celery -A {app} worker --without-gossip --without-mingle --without-heartbeat"
    environment["DJANGO_SETTINGS_MODULE"] = f"{__name__}.shop_settings"
    return System(name, app, lambda count: [f"{worker} -c {count}"], load, True, environment)


_DJANGO = f"{__name__}.celery_settings"
_ALL = [
    System(
        "belfry",
        f"{__name__}.belfry_app",
        lambda count: [f"celery -A scheduler_project worker -c {count}"],
        load=120_000,
        uses_postgres=True,
    ),
    _pgqueuer(100),
    _pgqueuer(1000),
    System(
        "huey",
        f"{__name__}.huey_app",
        lambda count: [f"huey.bin.huey_consumer {__name__}.huey_app.huey -k process -w {count} -q -n"],
        load=18_000,
    ),
    System(
        "dramatiq",
        f"{__name__}.dramatiq_app",
        lambda count: [f"dramatiq {__name__}.dramatiq_app --processes {count} --threads 1"],
        load=25_000,
        # It polls, by default up to a second apart and for two messages at a time.
        environment={"dramatiq_queue_prefetch": "500", "dramatiq_worker_timeout": "10"},
    ),
    System(
        "dramatiq-threads",
        f"{__name__}.dramatiq_app",
        lambda count: [f"dramatiq {__name__}.dramatiq_app --processes {count} --threads 200"],
        load=15_000,
        environment={"dramatiq_queue_prefetch": "20000"},
    ),
    System(
        "procrastinate",
        f"{__name__}.procrastinate_app",
        lambda count: [f"{__name__}.procrastinate_app"] * count,
        load=2_200,
        uses_postgres=True,
    ),
    _dbos(4),
    _dbos(32),
    _shop("shop-belfry", 20_000, BENCH_BELFRY="1"),
    _shop("shop-celery", 5_000),
    _celery("celery-solo", "solo", 9_000),
    _celery("celery-prefork", "prefork", 5_000),
    _celery("celery-django", "prefork", 5_000, DJANGO_SETTINGS_MODULE=_DJANGO),
    _celery("chords-on-redis", "solo", 5_000, BENCH_RESULTS="redis"),
    _celery("celery-results", "solo", 2_000, DJANGO_SETTINGS_MODULE=_DJANGO, BENCH_RESULTS="django-db"),
]
SYSTEMS = {system.name: system for system in _ALL}
