"""Schedules in django-celery-beat, under its own scheduler. `_belfry_beat` has the same functions."""

# ruff: noqa: E402
import django

django.setup()

import json
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from django.core.management import call_command
from django_celery_beat.models import CrontabSchedule, IntervalSchedule, PeriodicTask, PeriodicTasks
from django_celery_beat.schedulers import DatabaseScheduler

from ..systems.celery_app import app, unfinished  # noqa: F401


def install() -> None:
    call_command("migrate", verbosity=0)


def define_idle(numbers: range) -> None:
    # Half a day away, so that it need not even load them.
    hour = (datetime.now(UTC).hour + 12) % 24
    crontabs = [CrontabSchedule.objects.create(minute=minute, hour=hour) for minute in range(60)]
    _store({number: {"crontab": crontabs[number % 60]} for number in numbers})


def define_hourly(first_slots: Mapping[int, datetime]) -> None:
    hourly = IntervalSchedule.objects.create(every=1, period=IntervalSchedule.HOURS)
    hour = timedelta(hours=1)
    _store({number: {"interval": hourly, "last_run_at": slot - hour} for number, slot in first_slots.items()})


def edit(number: int) -> None:
    task = PeriodicTask.objects.get(name=f"job-{number}")
    task.description += "."
    task.save()


def scheduler() -> Any:
    return DatabaseScheduler(app)


def _store(schedules: Mapping[int, dict[str, Any]]) -> None:
    PeriodicTask.objects.bulk_create(
        PeriodicTask(name=f"job-{number}", task="work0", kwargs=json.dumps({"number": number}), **schedule)
        for number, schedule in schedules.items()
    )
    PeriodicTasks.update_changed()
