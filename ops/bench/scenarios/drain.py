"""Drain a backlog of no-op tasks: every system, and Belfry watched by Flower."""

import re
from collections.abc import Iterator
from urllib.request import ProxyHandler, build_opener

from tests.support.servers import HOST, free_port, is_listening

from ..figures import Figure, Measure, Target
from ..lab import Lab
from ..site import Site
from ..trial import Trial

CELERY = ("celery-solo", "celery-prefork", "celery-results")
DRAIN = Measure(
    "Drain no-op tasks",
    "tasks/s",
    (
        Target(2, times="pgqueuer-*"),
        Target(10, times="celery-solo"),
        Target(1.3, times="pgqueuer-*", subject="belfry with Flower"),
    ),
)


def run(lab: Lab) -> Iterator[Figure]:
    for system in lab.systems("belfry"):
        with lab.site() as site:
            yield DRAIN.of("belfry", drain_with_history(Trial(site), lab.scaled(system.load)))
        with lab.site() as site:
            yield DRAIN.of("belfry with Flower", drain_under_flower(site, lab.scaled(system.load)))
    for system in lab.systems("pgqueuer-*", "huey", "dramatiq", "procrastinate", *CELERY):
        with lab.site(system) as site:
            yield DRAIN.of(system.name, Trial(site).drain(lab.scaled(system.load)))


def drain_with_history(trial: Trial, count: int) -> float:
    rate = trial.drain(count)
    if (runs := trial.site.call(count_successes)) != trial.issued:
        raise RuntimeError(f"{trial.issued:,} tasks left {runs:,} successful runs in the history.")
    return rate


def count_successes() -> int:
    from tasks_app.models import TaskRun

    return TaskRun.objects.filter(status="succeeded").count()


def drain_under_flower(site: Site, count: int) -> float:
    port = free_port()
    site.start("celery", "-A", "scheduler_project", "flower", f"--address={HOST}", f"--port={port}")
    trial = Trial(site)
    site.wait_until(lambda: is_listening(port), "Flower to listen")

    def flower_sees_tasks() -> bool:
        trial.run(10)
        return successes_seen(port) > 0

    site.wait_until(flower_sees_tasks, "Flower to switch events on", interval=0.25)
    site.wait_until_quiet()
    seen = successes_seen(port)
    rate = drain_with_history(trial, count)
    site.wait_until(lambda: successes_seen(port) >= seen + count, "Flower to see every task", interval=0.25)
    return rate


def successes_seen(port: int) -> float:
    with build_opener(ProxyHandler({})).open(f"http://{HOST}:{port}/metrics", timeout=120) as reply:
        metrics = reply.read().decode()
    return sum(map(float, re.findall(r'^flower_events_total\{.*"task-succeeded".*\} (\S+)', metrics, re.M)))
