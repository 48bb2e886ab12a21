"""What each version of a job changed."""

from difflib import unified_diff
from itertools import islice
from typing import Any, NamedTuple

from tasks_app.core.masking import MASK
from tasks_app.jobs.fields import NAMES
from tasks_app.models import Job, JobVersion
from tasks_app.operations import wording
from tasks_app.templatetags.belfry_admin import pretty

PAGE_ROWS = 20


class Change(NamedTuple):
    field: str
    lines: list[str]


def history(job: Job, before: int | None) -> list[tuple[JobVersion, list[Change]]]:
    """A page of versions, the newest first, each with how it differs from the one before it."""
    older = job.versions.filter(version__lt=before) if before else job.versions.all()
    found: list[Any] = list(older.order_by("-version")[: PAGE_ROWS + 1])
    pairs = zip(found[:PAGE_ROWS], [*found[1:], None], strict=False)
    return [(version, _changes(earlier, version)) for version, earlier in pairs]


def _changes(earlier: JobVersion | None, version: JobVersion) -> list[Change]:
    changes = []
    for name in NAMES:
        old, new = getattr(earlier, name, None), getattr(version, name)
        if old != new and (earlier or new):
            lines = list(
                islice(unified_diff(_lines(name, old), _lines(name, new), lineterm="", n=2), 2, None)
            )
            shown = [" …" if line.startswith("@@") else line for line in lines[1:]]
            label = str(JobVersion._meta.get_field(name).verbose_name)  # type: ignore[union-attr]
            changes.append(Change(label, shown or [" Only something that is not shown, such as a secret."]))
    return changes


def _lines(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    if name == "ping_urls":
        return [f"{event}: {MASK}" for event in value]
    if name == "schedule":
        return [wording.schedule(value)]
    return (pretty(value) if isinstance(value, list | dict) else str(value)).splitlines()
