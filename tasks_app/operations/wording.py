"""Stored schedules and steps in words. One that can no longer be read still gets its line."""

from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from django.utils import timezone
from django.utils.text import camel_case_to_spaces, capfirst

from tasks_app.core import codec
from tasks_app.core.notation import time_with_zone
from tasks_app.exceptions import BelfryError
from tasks_app.jobs.steps.base import Step, kinds
from tasks_app.operations import clock
from tasks_app.schedules import Schedule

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


def next_times(stored: Any) -> list[tuple[str, datetime]]:
    """The coming slots, each also as it reads in the schedule's own zone."""
    try:
        slots = Schedule.from_json(stored).upcoming(clock.now(), TIMES_PREVIEWED)
    except BelfryError:
        return []
    zone = ZoneInfo(stored["tz"]) if stored.get("tz") else timezone.get_current_timezone()
    return [(f"{slot.astimezone(zone):%a} {time_with_zone(slot, zone)}", slot) for slot in slots]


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
