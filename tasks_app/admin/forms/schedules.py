"""A job's schedule. The page shows only the fields of the chosen kind."""

import re
from dataclasses import fields
from datetime import datetime, time
from typing import Any

from django import forms
from django.conf import settings
from django.core.exceptions import ValidationError

from tasks_app.admin.forms.fields import Lines, Seconds, refusals_as_errors, show_by_choice
from tasks_app.jobs.timetable import links
from tasks_app.operations import clock
from tasks_app.schedules import After, Autorun, Calendar, Cron, Every, Manual, Once, Schedule
from tasks_app.schedules.after import ALL, ANY, ENDINGS
from tasks_app.schedules.calendars import REPEATS, WEEKDAYS
from tasks_app.schedules.days_off import WEEKENDS
from tasks_app.schedules.observance import SKIP
from tasks_app.schedules.parsing import parse_date, parse_time, parse_time_of_day, parse_zone

# Two ways to make a cron expression without writing one.
LISTS, WORKING_DAY = "lists", "working_day"
# A month's first and last working day: the day in the expression, and where it moves if that is a day off.
WORKING_DAYS = {"last": ("L", "previous"), "first": ("1", "next")}
KINDS: dict[type[Schedule], str] = {
    Cron: "By a cron expression",
    Every: "At an interval",
    Calendar: "By the calendar",
    Once: "Once",
    After: "After other jobs",
    Autorun: "When the scheduler starts",
    Manual: "Only by hand",
}
FIELDS = {kind.kind: [field.name for field in fields(kind)] for kind in KINDS}
FIELDS[LISTS] = ["minutes", "hours", "weekdays", "tz", "holidays", "on_holiday"]
FIELDS[WORKING_DAY] = ["working_day", "time_of_day", "start", "end", "tz", "holidays"]
FIELDS[Calendar.kind].append("time_of_day")
FIELDS_BY_REPEAT = {each: ["every"] for each in REPEATS if each != "none"} | {"weekly": ["every", "days"]}
NEEDED = ("expression", "interval", "at", "jobs", "minutes", "hours", "weekdays", "working_day")
TIMES = ("at", "start", "end")
# What the refusals of `tasks_app.schedules` say to programmers, and what that is called here.
PHRASES = {
    "'every'": "“Every”",
    "Autorun()": f"“{KINDS[Autorun]}”",
    "--every or Every(...)": f"“{KINDS[Every]}”",
}


def _ticks(choices: Any) -> forms.MultipleChoiceField:
    return forms.MultipleChoiceField(choices=choices, widget=forms.CheckboxSelectMultiple({"class": "ticks"}))


def _as_typed(stored: object, zone: str) -> str:
    """A time as it reads in the schedule's zone. Only in an hour that comes twice does it need an offset."""
    try:
        moment = datetime.fromisoformat(str(stored))
        local = moment.astimezone(parse_zone(zone)) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        return str(stored)
    is_ambiguous = local.replace(fold=0).utcoffset() != local.replace(fold=1).utcoffset()
    shown = local if is_ambiguous else local.replace(tzinfo=None)
    return shown.isoformat(" ", "seconds" if local.second else "minutes")


def _day_and_time(start: str) -> tuple[str, str]:
    """A calendar's start as its two fields show it. One that needs its offset stays whole."""
    found = re.fullmatch(r"(\S+) ([\d:]+)", start)
    return (found[1], found[2]) if found else (start, "")


def _ticked(expression: object) -> dict[str, object]:
    """The ticks that make this expression, if any do."""
    if not (found := re.fullmatch(r"([\d,]+) ([\d,]+) \* \* ([\d,]+)", str(expression))):
        return {}
    minutes, hours, weekdays = ([int(each) for each in part.split(",") if each] for part in found.groups())
    if any(minute % 5 for minute in minutes):
        return {}
    return {"kind": LISTS, "minutes": minutes, "hours": hours, "weekdays": [day % 7 for day in weekdays]}


def _on_working_day(stored: dict[str, Any]) -> dict[str, object]:
    """The choices that make this schedule, if it is on each month's first or last working day."""
    found = re.fullmatch(r"([1-5]?\d) ([12]?\d) (L|1) \* \*", str(stored.get("expression")))
    holidays = stored.get("holidays")
    if found and isinstance(holidays, list) and WEEKENDS in holidays:
        for which, rule in WORKING_DAYS.items():
            if rule == (found[3], stored.get("on_holiday")):
                return {
                    "kind": WORKING_DAY,
                    "working_day": which,
                    "time_of_day": f"{int(found[2]):02}:{int(found[1]):02}",
                    "holidays": [each for each in holidays if each != WEEKENDS],
                }
    return {}


class TimeOfDay(forms.CharField):
    def clean(self, value: Any) -> time | None:
        with refusals_as_errors():
            return parse_time_of_day(text) if (text := super().clean(value)) else None


class ScheduleForm(forms.Form):
    kind = forms.ChoiceField(
        label="Runs",
        choices=[
            *((kind.kind, label) for kind, label in KINDS.items()),
            (WORKING_DAY, "On each month's first or last working day"),
            (LISTS, "At chosen minutes, hours and days"),
        ],
    )
    expression = forms.CharField(
        widget=forms.TextInput({"class": "code", "placeholder": "30 2 * * *"}),
        help_text="Minute, hour, day of the month, month and day of the week, or a macro such as @daily.",
    )
    interval = Seconds(label="Every", help_text="Such as 30s, 15m or 1h30m.")
    at = forms.CharField(help_text="Such as 09:00 or 2027-03-01 09:00.")
    repeat = forms.ChoiceField(
        choices=[(each, "Never" if each == "none" else each.capitalize()) for each in REPEATS],
        initial="daily",
    )
    every = forms.FloatField(initial=1, help_text="So many hours, days, weeks, months or years apart.")
    days = _ticks([(key, name[:3]) for key, name in WEEKDAYS.items()])
    working_day = forms.ChoiceField(
        label="Day",
        choices=[(which, f"The {which} working day") for which in WORKING_DAYS],
        help_text="Weekends are no working days, nor are the holidays below.",
    )
    time_of_day = TimeOfDay(help_text="Such as 09:00.")
    minutes = _ticks([(minute, f"{minute:02}") for minute in range(0, 60, 5)])
    hours = _ticks([(hour, f"{hour:02}") for hour in range(24)])
    weekdays = _ticks([(number % 7, name[:3]) for number, name in enumerate(WEEKDAYS.values(), start=1)])
    jobs = Lines(label="After the jobs", help_text="One name on each line.")
    on = forms.ChoiceField(
        label="When a job", choices=[(key, words.capitalize()) for key, words in ENDINGS.items()]
    )
    wait_for = forms.ChoiceField(
        label="With several jobs",
        choices=[
            ("", "Choose…"),
            (ALL, "Wait for all, and run once for each slot"),
            (ANY, "Run after any, once for each of them"),
        ],
    )
    start = forms.CharField(
        label="From", help_text="Such as 2027-03-01. A calendar counts from this day, or else from today."
    )
    end = forms.CharField(label="Until")
    tz = forms.CharField(label="Time zone", help_text="Such as Europe/Berlin.")
    holidays = forms.CharField(
        help_text="Such as US, DE-BY, NYSE, 2027-12-24 or weekends, separated by commas."
    )
    on_holiday = forms.ChoiceField(
        label="On a holiday",
        choices=[
            (SKIP, "Skip the slot"),
            *((way, f"Run on the {way} working day") for way in ("previous", "next")),
        ],
    )
    host = forms.CharField(help_text="Empty for whichever host starts first.")

    def __init__(self, posted: Any, stored: Any, *, as_ticks: bool = False) -> None:
        self.stored = stored if isinstance(stored, dict) else {}
        initial = {"tz": settings.TIME_ZONE} | {name: value for name, value in self.stored.items() if value}
        initial |= {name: _as_typed(initial[name], initial["tz"]) for name in TIMES if name in initial}
        if initial.get("kind") == Calendar.kind and "start" in initial:
            initial["start"], initial["time_of_day"] = _day_and_time(initial["start"])
        initial |= _on_working_day(self.stored)
        if len(links.followed(self.stored)) > 1:
            initial.setdefault("wait_for", ANY)  # That choice has been made. It is not stored.
        if as_ticks:
            initial |= _ticked(initial.get("expression"))
        if isinstance(holidays := initial.get("holidays"), list):
            initial["holidays"] = ", ".join(map(str, holidays))
        super().__init__(posted, initial=initial, prefix="schedule", use_required_attribute=False)
        for name, field in self.fields.items():
            field.required = name == "kind"
        show_by_choice(self, "kind", FIELDS)
        show_by_choice(self, "repeat", FIELDS_BY_REPEAT)

    def clean(self) -> Any:
        if self.errors:
            return None
        kind = self.cleaned_data["kind"]
        given = {
            name: value for name in FIELDS[kind] if (value := self.cleaned_data[name]) not in (None, "", [])
        }
        with refusals_as_errors(PHRASES):
            self._check_complete(kind, given)
            given["tz"] = parse_zone(given.get("tz", settings.TIME_ZONE)).key
            if kind == Calendar.kind:
                given.setdefault("start", "today")
            given |= {name: self._time(name, given) for name in TIMES if name in given}
            if kind == LISTS:
                ticked = Cron.from_lists(given["minutes"], given["hours"], given["weekdays"])
                kind, given["expression"] = Cron.kind, ticked.expression
            elif kind == WORKING_DAY:
                (day, way), at = WORKING_DAYS[given["working_day"]], given["time_of_day"]
                kind, given["expression"] = Cron.kind, f"{at.minute} {at.hour} {day} * *"
                given |= {"holidays": f"{given.get('holidays', '')},{WEEKENDS}", "on_holiday": way}
            own = {name: value for name, value in given.items() if name in FIELDS[kind]}
            own.pop("time_of_day", None)
            return Schedule.from_json({"kind": kind, **own}).to_json()

    def _check_complete(self, kind: str, given: dict[str, Any]) -> None:
        needed = [name for name in FIELDS[kind] if name in NEEDED]
        start_has_time = "start" in given and parse_date(given["start"], clock.now().date()) is None
        if kind == WORKING_DAY or (kind == Calendar.kind and not start_has_time):
            needed.append("time_of_day")
        faults = {name: "This field is required." for name in needed if name not in given}
        if at := given.get("time_of_day"):
            if kind == Calendar.kind and start_has_time:
                faults["start"] = "Give only a date here, such as 2027-03-01. The time of day is above."
            elif kind == WORKING_DAY and at.second:
                faults["time_of_day"] = "Give whole minutes, such as 09:00."
        if given.get("on_holiday", SKIP) != SKIP and "holidays" not in given:
            faults["holidays"] = "Say which days are holidays, or choose “Skip the slot” below."
        if len({*given.get("jobs", ())}) > 1 and "wait_for" not in given:
            faults["wait_for"] = "Choose whether it waits for all these jobs, or runs after any."
        if faults:
            raise ValidationError(faults)

    def _time(self, name: str, given: dict[str, Any]) -> datetime | str:
        """One that is left alone stays as it is stored, with the fraction of a second that is not shown."""
        text, shown, zone, now = given[name], self.initial.get(name), given["tz"], clock.now()
        if name == "start" and self.stored.get("kind") == Calendar.kind:
            shown = f"{shown} {self.initial.get('time_of_day', '')}".strip()
        if (
            name == "start"
            and self.cleaned_data["kind"] == Calendar.kind
            and (at := given.get("time_of_day"))
        ):
            day = parse_date(text, now.astimezone(parse_zone(zone)).date())
            text = f"{day} {at.isoformat('seconds' if at.second else 'minutes')}"
        if text == shown and zone == self.initial["tz"]:
            return str(self.stored[name])
        return parse_time(text, now=now, tz=zone)
