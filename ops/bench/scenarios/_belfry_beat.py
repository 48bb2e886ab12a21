"""Schedules in Belfry. `_stock_beat` has the same functions."""

from ..systems.belfry_app import install, tasks, unfinished  # noqa: F401

# isort: split
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from celery import current_app

from tasks_app import jobs
from tasks_app.beat import Scheduler
from tasks_app.schedules import Cron, Every, Schedule


def define_idle(numbers: range) -> None:
    hour = (datetime.now(UTC).hour + 12) % 24
    _store({number: Cron(f"{number % 60} {hour} * * *", tz="UTC") for number in numbers})


def define_hourly(first_slots: Mapping[int, datetime]) -> None:
    _store({number: Every("1h", start=slot) for number, slot in first_slots.items()})


def edit(number: int) -> None:
    job = jobs.get(f"job-{number}")
    jobs.update(job, description=job.description + ".")


def scheduler() -> Any:
    return Scheduler(current_app)


def _store(schedules: Mapping[int, Schedule]) -> None:
    jobs.define_many(
        {"name": f"job-{number}", "schedule": schedule, "steps": [jobs.Call(tasks[0], number=number)]}
        for number, schedule in schedules.items()
    )
