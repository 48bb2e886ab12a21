"""Stored schedules and steps in words. One that can no longer be read still gets its line."""

from contextlib import suppress
from dataclasses import MISSING, Field
from datetime import datetime, timedelta, tzinfo
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from django.utils import timezone
from django.utils.text import camel_case_to_spaces, capfirst

from tasks_app.core import codec
from tasks_app.core.durations import format_duration
from tasks_app.core.masking import arguments_json, masked, masked_repeats, masked_value, shown
from tasks_app.core.notation import readable, time_with_zone
from tasks_app.engine.database.dialects import as_json
from tasks_app.exceptions import BelfryError
from tasks_app.jobs import Backfill
from tasks_app.jobs.steps import launch
from tasks_app.jobs.steps.base import Step, kinds
from tasks_app.jobs.timetable import slots
from tasks_app.models.jobs import Job
from tasks_app.operations import clock
from tasks_app.schedules import Schedule
from tasks_app.schedules.days_off import WEEKENDS
from tasks_app.schedules.observance import Observing

TIMES_PREVIEWED = 5
LINE_LENGTH = 100
_OPTION_LABELS = {
    "on_crash": "If its worker dies",
    "expires": "Expires after",
    "backoff": "Wait before a retry",
    "max_backoff": "Longest wait before a retry",
    "atomic": "In one transaction",
    "per_process": "At once in a process",
    "max_running": "Running at most",
    "maximum_parallel_instances": "Enqueued at most",
    "max_debounce": "Longest debounce",
    "retry_on": "Retried on",
}
_STEP_LABELS = {"args": "Arguments", "cwd": "Directory", "env": "Environment", "sql": "SQL", "stdin": "Input"}


class StepText(NamedTuple):
    kind: str
    line: str
    stored: codec.Object

    @property
    def details(self) -> list[str]:
        """Lines with all that it was given, masked, under the labels of its form."""
        task_type, data = self.stored["type"], readable(masked_value(self.stored.get("data", {})))
        if not isinstance(data, dict):
            return labelled("Damaged", data)
        if task_type in kinds:
            own = {each.name: each for each in kinds[task_type].own_fields()}
            given = [
                (step_field_label(own[name]) if name in own else name, value)
                for name, value in data.items()
                if name not in own or value != step_field_default(own[name])
            ]
        else:
            given = [("Task type", task_type), *([("Arguments", data)] if data else [])]
        return [line for pair in (*given, *options(self.stored.get("options"))) for line in labelled(*pair)]


def labelled(label: str, value: object) -> list[str]:
    """A value beside its label, or indented below it if it has several lines, names or items."""
    if isinstance(value, dict) and value:
        lines = [f"{name}: {as_json(item)}" for name, item in value.items()]
    elif isinstance(value, list) and value:
        lines = [item if isinstance(item, str) else as_json(item) for item in value]
    else:
        lines = value.splitlines() if isinstance(value, str) else [as_json(value)]
        if len(lines) <= 1:
            return [f"{label}: {''.join(lines)}"]
    return [f"{label}:", *(f"  {line}" for line in lines)]


def step_field_label(own: Field[Any]) -> str:
    return own.metadata.get("label") or _STEP_LABELS.get(own.name) or capfirst(own.name.replace("_", " "))


def step_field_default(own: Field[Any]) -> Any:
    if own.default_factory is not MISSING:
        return own.default_factory()
    return None if own.default is MISSING else own.default


def schedule(stored: Any) -> str:
    try:
        return Schedule.from_json(stored).describe()
    except BelfryError as error:
        return f"Not valid: {error}"


def is_schedule(stored: Any) -> bool:
    try:
        Schedule.from_json(stored)
    except BelfryError:
        return False
    return True


def arguments(task_type: str, data: Any, headers: Any) -> str:
    """A call's arguments in one short line, masked."""
    given = masked(readable(shown(task_type, data, headers)))
    pairs = (
        [f"{name}={as_json(value)}" for name, value in given.items() if name != "inherited"]
        if isinstance(given, dict)
        else []
    )
    line = masked_repeats(
        ", ".join(pairs) or (as_json(given) if given else ""), arguments_json(task_type, data)
    )
    return line if len(line) <= LINE_LENGTH else line[:LINE_LENGTH] + "…"


def options(stored: Any) -> list[tuple[str, str]]:
    """Stored task options, each with its label."""
    given = stored if isinstance(stored, dict) else {}
    return [
        (option_label(name), _option(name, value)) for name, value in given.items() if name != "inherited"
    ]


def job_options(job: Job) -> list[tuple[str, str]]:
    """The queues and priorities that its steps end up with, and the options that it gives them all."""
    tasks = []
    for number in range(len(stored_steps(job.steps))):
        with suppress(BelfryError):
            tasks.append(launch.task_for(job.name, job.steps, job.options, number, job.tenant_id))
    placing = {
        name: list(dict.fromkeys(getattr(task.options, name) for task in tasks))
        for name in ("queue", "priority")
    }
    return options(placing | job.options | placing if tasks else {})


def option_label(name: str) -> str:
    return _OPTION_LABELS.get(name) or capfirst(name.replace("_", " "))


def _option(name: str, value: Any) -> str:
    match name, value:
        case _, None:
            return "none"
        case _, bool():
            return "yes" if value else "no"
        case "on_crash", _:
            return "run it again" if value == "rerun" else "fail"
        case "timeout" | "expires" | "backoff" | "max_backoff" | "debounce" | "max_debounce", int() | float():
            return format_duration(timedelta(seconds=value))
        case "keep" | "keep_failed", int() | float():
            return format_duration(timedelta(seconds=value))
        case "limits", list():
            return "; ".join(map(_limit, value))
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _limit(stored: codec.Object) -> str:
    span = f"in {format_duration(timedelta(seconds=stored['per']))}" if stored.get("per") else "at once"
    return f"{stored.get('size')} {span}" + (f" for each {stored['key']}" if stored.get("key") else "")


def next_times(stored: Any, offset: timedelta = slots.NO_OFFSET) -> list[tuple[str, datetime]]:
    """The coming starts, each as it reads in the schedule's own zone, with what holidays do to them."""
    try:
        schedule, now = Schedule.from_json(stored), clock.now() - offset
    except BelfryError:
        return []
    coming = schedule.upcoming(now, TIMES_PREVIEWED)
    remarks = dict.fromkeys(coming, "")
    if coming and isinstance(schedule, Observing):
        day_off = "a day off" if WEEKENDS in schedule.holidays else "a holiday"
        remarks |= {slot: f", moved from {day_off}" for slot in coming if schedule.is_moved(slot)}
        for first, _, count in schedule.skipped_for_holidays(now, coming[-1])[:TIMES_PREVIEWED]:
            remarks[first] = f", skipped{f' with {count - 1:,} more' if count > 1 else ''}: {day_off}"
    zone = ZoneInfo(schedule.zone) if schedule.zone else timezone.get_current_timezone()
    return [(_time(slot + offset, zone) + remarks[slot], slot + offset) for slot in sorted(remarks)]


def slot(job: Job, moment: datetime) -> str:
    return _time(moment, ZoneInfo(slots.zone_of(job)))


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
