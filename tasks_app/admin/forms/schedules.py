"""A job's schedule. The page shows only the fields of the chosen kind."""

import re
from dataclasses import fields
from datetime import datetime
from typing import Any

from django import forms
from django.conf import settings
from django.core.exceptions import ValidationError

from tasks_app.admin.forms.fields import Lines, Seconds, refusals_as_errors, show_by_choice
from tasks_app.operations import clock
from tasks_app.schedules import After, Autorun, Calendar, Cron, Every, Manual, Once, Schedule
from tasks_app.schedules.after import ENDINGS
from tasks_app.schedules.calendars import REPEATS, WEEKDAYS
from tasks_app.schedules.observance import SKIP
from tasks_app.schedules.parsing import parse_time, parse_zone

LISTS = "lists"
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
NEEDED = ("expression", "interval", "at", "jobs", "minutes", "hours", "weekdays")
TIMES = ("at", "start", "end")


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


def _ticked(expression: object) -> dict[str, object]:
    """The ticks that make this expression, if any do."""
    if not (found := re.fullmatch(r"([\d,]+) ([\d,]+) \* \* ([\d,]+)", str(expression))):
        return {}
    minutes, hours, weekdays = ([int(each) for each in part.split(",") if each] for part in found.groups())
    if any(minute % 5 for minute in minutes):
        return {}
    return {"kind": LISTS, "minutes": minutes, "hours": hours, "weekdays": [day % 7 for day in weekdays]}


class ScheduleForm(forms.Form):
    kind = forms.ChoiceField(
        label="Runs",
        choices=[
            *((kind.kind, label) for kind, label in KINDS.items()),
            (LISTS, "At chosen minutes, hours and days"),
        ],
    )
    expression = forms.CharField(
        widget=forms.TextInput({"class": "code", "placeholder": "30 2 * * *"}),
        help_text="Minute, hour, day of the month, month and day of the week, or a macro such as @daily.",
    )
    interval = Seconds(label="Every", help_text="Such as 30s, 15m or 1h30m.")
    at = forms.CharField(help_text="Such as 09:00 or 2027-03-01 09:00.")
    repeat = forms.ChoiceField(choices=[(each, each.capitalize()) for each in REPEATS], initial="daily")
    every = forms.FloatField(initial=1, help_text="So many hours, days, weeks, months or years apart.")
    days = _ticks([(key, name[:3]) for key, name in WEEKDAYS.items()])
    minutes = _ticks([(minute, f"{minute:02}") for minute in range(0, 60, 5)])
    hours = _ticks([(hour, f"{hour:02}") for hour in range(24)])
    weekdays = _ticks([(number % 7, name[:3]) for number, name in enumerate(WEEKDAYS.values(), start=1)])
    jobs = Lines(label="After the jobs", help_text="One name on each line. Any of them sets it off.")
    on = forms.ChoiceField(
        label="When one", choices=[(key, words.capitalize()) for key, words in ENDINGS.items()]
    )
    start = forms.CharField(label="From", help_text="Such as 2027-03-01 09:00.")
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
        if as_ticks:
            initial |= _ticked(initial.get("expression"))
        if isinstance(holidays := initial.get("holidays"), list):
            initial["holidays"] = ", ".join(map(str, holidays))
        super().__init__(posted, initial=initial, prefix="schedule", use_required_attribute=False)
        for name, field in self.fields.items():
            field.required = name == "kind"
        show_by_choice(self, "kind", FIELDS)

    def clean(self) -> Any:
        if self.errors:
            return None
        kind = self.cleaned_data["kind"]
        given = {
            name: value for name in FIELDS[kind] if (value := self.cleaned_data[name]) not in (None, "", [])
        }
        needed = [name for name in FIELDS[kind] if name in NEEDED or (kind, name) == (Calendar.kind, "start")]
        if missing := {name: "This field is required." for name in needed if name not in given}:
            raise ValidationError(missing)
        with refusals_as_errors():
            given["tz"] = parse_zone(given.get("tz", settings.TIME_ZONE)).key
            given |= {name: self._time(name, given["tz"]) for name in TIMES if name in given}
            if kind == LISTS:
                ticked = Cron.from_lists(given["minutes"], given["hours"], given["weekdays"])
                kind, given["expression"] = Cron.kind, ticked.expression
            own = {name: value for name, value in given.items() if name in FIELDS[kind]}
            return Schedule.from_json({"kind": kind, **own}).to_json()

    def _time(self, name: str, zone: str) -> datetime | str:
        text = self.cleaned_data[name]
        if text == self.initial.get(name) and zone == self.initial["tz"]:
            return str(self.stored[name])
        return parse_time(text, now=clock.now(), tz=zone)
