"""Stored schedules and steps in words. One that can no longer be read still gets its line."""

from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from django.utils import timezone
from django.utils.text import camel_case_to_spaces, capfirst

from tasks_app.core import codec
from tasks_app.core.notation import time_with_zone
from tasks_app.exceptions import BelfryError
from tasks_app.jobs import Backfill, bookmarks, slots
from tasks_app.jobs.steps.base import Step, kinds
from tasks_app.models import Job
from tasks_app.operations import clock
from tasks_app.schedules import Schedule
from tasks_app.schedules.observance import Observing

TIMES_PREVIEWED = 5


class StepText(NamedTuple):
    kind: str
    line: str
    stored: codec.Object


def schedule(stored: Any) -> str:
    try:
        return Schedule.from_json(stored).describe()
    except BelfryError as error:
        return f"Not valid: {error}"


def next_times(stored: Any, offset: timedelta = slots.NO_OFFSET) -> list[tuple[str, datetime]]:
    """The coming starts, each as it reads in the schedule's own zone, with what holidays do to them."""
    try:
        schedule, now = Schedule.from_json(stored), clock.now() - offset
    except BelfryError:
        return []
    coming = schedule.upcoming(now, TIMES_PREVIEWED)
    remarks = dict.fromkeys(coming, "")
    if coming and isinstance(schedule, Observing):
        remarks |= {slot: ", moved from a holiday" for slot in coming if schedule.is_moved(slot)}
        for first, _, count in schedule.skipped_for_holidays(now, coming[-1])[:TIMES_PREVIEWED]:
            remarks[first] = f", skipped{f' with {count - 1:,} more' if count > 1 else ''}: a holiday"
    zone = ZoneInfo(schedule.zone) if schedule.zone else timezone.get_current_timezone()
    return [(_time(slot + offset, zone) + remarks[slot], slot + offset) for slot in sorted(remarks)]


def slot(job: Job, moment: datetime) -> str:
    return _time(moment, ZoneInfo(bookmarks.zone_of(job)))


def _time(moment: datetime, zone: tzinfo) -> str:
    return f"{moment.astimezone(zone):%a} {time_with_zone(moment, zone)}"


def backfill(job: Job, plan: Backfill) -> list[str]:
    groups = {
        "To run": plan.slots,
        "Left out, as they have succeeded": plan.succeeded,
        "Left out, as they are waiting or running already": plan.unfinished,
    }
    lines = [f"{title}: {_period(job, times)}." for title, times in groups.items() if times]
    return lines if plan.slots else ["There is nothing to run.", *lines]


def _period(job: Job, times: list[datetime]) -> str:
    first, last = slot(job, times[0]), slot(job, times[-1])
    return f"{len(times):,} slots, from {first} to {last}" if len(times) > 1 else f"1 slot, {first}"


def kind_label(task_type: str) -> str:
    if task_type not in kinds:
        return "Task"
    name = kinds[task_type].__name__
    return name if name.isupper() else capfirst(camel_case_to_spaces(name)).replace("Nats", "NATS")


def steps(stored: Any) -> list[StepText]:
    lines = [(step, _line(step)) for step in stored_steps(stored)]
    return [StepText(kind_label(step["type"]), line, step) for step, line in lines]


def _line(step: codec.Object) -> str:
    try:
        return Step.from_json(step).describe()
    except BelfryError:
        return str(step["type"])


def stored_steps(steps: object) -> list[codec.Object]:
    """The steps that can be read, even of a row that was damaged from outside."""
    listed = steps if isinstance(steps, list) else []
    return [step for step in listed if isinstance(step, dict) and isinstance(step.get("type"), str)]


def step_types(steps: object) -> list[str]:
    return list(dict.fromkeys(step["type"] for step in stored_steps(steps)))
