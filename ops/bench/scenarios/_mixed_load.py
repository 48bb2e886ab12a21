"""The load of the scenario `lock_waits`. Each task takes a few milliseconds, so every process gets some."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import chord
from django.db import transaction

from scheduler_project import celery_app
from tasks_app import Batch, Concurrency, Fail, Rate, jobs, task
from tasks_app.workflows import Flow, Step, Workflow

from .. import ledger

SECONDS = 0.003
ROUND = 50  # So many tasks of one kind follow each other in the queue.
STEPS = 5


@task
def work(number: int) -> None:
    ledger.work(number, SECONDS)


@task
def refused(number: int) -> None:
    ledger.work(number, SECONDS)
    raise Fail("The partner is down.")


@celery_app.task
def member(number: int) -> None:
    ledger.work(number, SECONDS)


@celery_app.task
def body(results: list[None]) -> None:
    pass


def step(flow: Flow) -> None:
    ledger.work(flow.options["next"], SECONDS)
    flow.options["next"] += 1


workflow = Workflow("mixed", [Step(step, name=f"step{index}") for index in range(STEPS)])


def customer(number: int) -> int:
    return number % 20


def enqueue(each: int) -> range:
    """Store about so many tasks of each kind, all visible at once, and return their numbers."""
    with transaction.atomic(), Batch("mixed") as batch:
        options: list[dict[str, Any]] = [
            {},
            {"on_crash": "fail"},
            {"atomic": True},
            {"limits": [Concurrency(2, key=customer)]},
            {"limits": [Concurrency(8, scope="partner")]},
            {"limits": [Rate(1_000, "1s")]},
            {"ordered": customer},
            {"fair": customer},
            {"batch": batch},
        ]
        kinds: list[Callable[[range], object]] = [partial(_tasks, work.using(**given)) for given in options]
        kinds += partial(_tasks, refused), _chord, _jobs, _workflows
        numbers = range(max(each // ROUND, 1) * ROUND * len(kinds))
        for turn, first in enumerate(numbers[::ROUND]):
            kinds[turn % len(kinds)](numbers[first : first + ROUND])
    return numbers


def _tasks(kind: Any, numbers: range) -> None:
    kind.enqueue_many({"number": number} for number in numbers)


def _chord(numbers: range) -> None:
    chord([member.s(number) for number in numbers], body.s()).delay()


def _jobs(numbers: range) -> None:
    for job in jobs.define_many(
        {"name": f"job-{first}", "steps": [jobs.Call(work, number=first + index) for index in range(STEPS)]}
        for first in numbers[::STEPS]
    ):
        jobs.run(job)


def _workflows(numbers: range) -> None:
    workflow.start_many({"next": first} for first in numbers[::STEPS])
