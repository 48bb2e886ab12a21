"""Belfry, with its default settings."""

import scheduler_project.setup  # noqa: F401

# isort: split
import json
import os
from collections.abc import Iterable

from django.core.management import call_command

from tasks_app import task
from tasks_app.models import WorkerTask

from .. import bodies
from . import TYPES, Call

PRIORITIES = int(os.environ.get("BENCH_PRIORITIES", 1))
OPTIONS = json.loads(os.environ.get("BENCH_OPTIONS", "{}"))

tasks = [
    task(type=f"bench.work{kind}", priority=kind % PRIORITIES, **OPTIONS)(bodies.chosen())
    for kind in range(TYPES)
]


def install() -> None:
    call_command("migrate", verbosity=0)


def enqueue_many(calls: Iterable[Call], kind: int = 0) -> None:
    tasks[kind].enqueue_many(calls)


def enqueue_each(numbers: Iterable[int]) -> None:
    for number in numbers:
        tasks[0].enqueue(number)


def unfinished() -> int:
    return WorkerTask.objects.count()
