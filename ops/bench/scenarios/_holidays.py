"""The jobs of the scenario `holidays`. Those that are due share 300 schedules, and one slot of each day."""

import gc
import time
from datetime import UTC, date, datetime, timedelta

from tasks_app import jobs
from tasks_app.engine import recurrence
from tasks_app.engine.database import db
from tasks_app.models import RecurrentTask, WorkerTask
from tasks_app.schedules import Cron

from ..systems.belfry_app import tasks

CALENDARS = ("US", "US-CA", "DE-BY", "GB", "JP", "IN", "BR", "FR", "NYSE", "ECB")
POLICIES = ("skip", "previous", "next")
OWN_DATES = 10


def define(due: int, total: int) -> None:
    now = datetime.now(UTC)
    expressions = [f"{now.minute} {now.hour} * * *"] * due
    expressions += [f"{number % 59} {(now.hour + 12) % 24} * * *" for number in range(due, total)]
    defined = jobs.define_many(
        {
            "name": f"job-{number}",
            "schedule": _schedule(expression, number, now.date()),
            "steps": [jobs.Call(tasks[0], number=number)],
        }
        for number, expression in enumerate(expressions)
    )
    by_schedule: dict[Cron, list[int]] = {}
    for number, job in enumerate(defined[:due]):
        by_schedule.setdefault(_schedule(expressions[number], number, now.date()), []).append(job.pk)
    for schedule, ids in by_schedule.items():
        RecurrentTask.objects.filter(owner_id__in=db.id_list(ids)).update(
            next_execution_time=schedule.previous(now)
        )


def fire(due: int) -> float:
    """Return the seconds that it takes a process which has read no schedule and no calendar yet."""
    db.now()
    gc.collect()
    gc.freeze()  # As a beat does.
    began = time.monotonic()
    recurrence.fire_all_due()
    seconds = time.monotonic() - began
    if (queued := WorkerTask.objects.count()) != due:
        raise RuntimeError(f"{queued:,} tasks were queued for {due:,} jobs.")
    return seconds


def _schedule(expression: str, number: int, today: date) -> Cron:
    """One of its own holidays comes within days, so that its next slot has to be skipped or moved."""
    own = today + timedelta(days=1 + number // 30 % OWN_DATES)
    return Cron(expression, "UTC", holidays=[CALENDARS[number % 10], own], on_holiday=POLICIES[number % 3])
