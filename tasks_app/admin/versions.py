"""What each version of a job changed, in the words of the job's form."""

from collections.abc import Iterator
from datetime import timedelta
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from django.utils.text import capfirst

from tasks_app.admin.forms.jobs import TICKED, JobForm
from tasks_app.core.durations import format_duration
from tasks_app.core.masking import MASK, masked_value
from tasks_app.jobs.defining.fields import NAMES, defaults
from tasks_app.models import Job, JobVersion
from tasks_app.operations import wording

PAGE_ROWS = 20
CONTEXT_LINES = 2
INDENT = "  "
_LABELS = {"options": "Options of every step", "origin": "Maintained by", "party_id": "Party"}


class Change(NamedTuple):
    label: str
    lines: list[str]


def history(job: Job, before: int | None) -> list[tuple[JobVersion, list[Change]]]:
    """A page of versions, the newest first, each with how it differs from the one before it."""
    older = job.versions.filter(version__lt=before) if before else job.versions.all()
    found: list[Any] = list(older.order_by("-version")[: PAGE_ROWS + 1])
    pairs = zip(found[:PAGE_ROWS], [*found[1:], None], strict=False)
    return [(version, list(_changes(earlier, version))) for version, earlier in pairs]


def _changes(earlier: JobVersion | None, version: JobVersion) -> Iterator[Change]:
    """The first version shows what it does not leave at the default."""
    usual = defaults()
    for name in NAMES:
        if _value(version, name) != (_value(earlier, name) if earlier else usual[name]):
            lines = list(_difference(_lines(earlier, name) if earlier else [], _lines(version, name)))
            yield Change(_label(name), lines or [" Only something that is not shown, such as a secret."])


def _label(name: str) -> str:
    in_form = JobForm.base_fields.get(name)
    return str((in_form and in_form.label) or _LABELS.get(name) or capfirst(name.replace("_", " ")))


def _value(version: JobVersion, name: str) -> Any:
    value = getattr(version, name)
    if name == "metadata" and isinstance(value, dict):
        return {key: item for key, item in value.items() if key != TICKED}  # That is the form's own note.
    return value


def _lines(version: JobVersion, name: str) -> list[str]:
    match name, value := _value(version, name):
        case _, None:
            return []
        case "schedule", _:
            return [wording.schedule(value)]
        case "steps", _:
            return [line for step in wording.steps(value) for line in (step.kind, *_indented(step.details))]
        case "options", _:
            return [f"{label}: {text}" for label, text in wording.options(value)]
        case "ping_urls", _:
            return [f"{event}: {MASK}" for event in value]
        case "spread" | "expect_success_every", _:
            return [format_duration(timedelta(seconds=value))]
        case "missed" | "overlap", _:
            return [getattr(version, f"get_{name}_display")()]
        case _, bool():
            return ["Yes" if value else "No"]
        case _, dict():
            return [line for pair in masked_value(value).items() for line in wording.labelled(*pair)]
        case _, list():
            return [str(item) for item in masked_value(value)]
    return str(value).splitlines()


def _indented(lines: list[str]) -> list[str]:
    return [INDENT + line for line in lines]


def _difference(old: list[str], new: list[str]) -> Iterator[str]:
    """As a unified diff. A part that begins inside a step begins with that step's heading."""
    for number, part in enumerate(SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT_LINES)):
        first = part[0][1]
        headings = [place for place, line in enumerate(old[: first + 1]) if not line.startswith(INDENT)]
        if number:
            yield " …"
        if headings and headings[-1] < first:
            yield f" {old[headings[-1]]}"
            if headings[-1] < first - 1:
                yield f" {INDENT}…"
        for change, old_start, old_end, new_start, new_end in part:
            sign = " " if change == "equal" else "-"
            yield from (sign + line for line in old[old_start:old_end])
            if change != "equal":
                yield from (f"+{line}" for line in new[new_start:new_end])
