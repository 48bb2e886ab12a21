"""Each job's bookmark, by which a beat finds it when it is due."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from django.db.models import Q, QuerySet, TextField
from django.db.models.functions import Cast

from tasks_app import payloads
from tasks_app.engine import db
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs import skips, slots
from tasks_app.models import Job, JobRun, RecurrentTask
from tasks_app.models.jobs import JOB
from tasks_app.schedules import Schedule
from tasks_app.schedules.wallclock import TICK

# Bookmarks have the types under which `scheduler_db` knows them.
CRON, GENERIC_AGENT, OTHER = "Cron", "GenericAgent", "Job"
SETTINGS_ORIGIN = "settings"
GENERIC_AGENT_STEP = "belfry.generic_agent"


class Timing(NamedTuple):
    """What a version of a job said about when it runs."""

    version: int
    schedule_text: str
    is_active: bool


@lru_cache(maxsize=4096)
def schedule_from(text: str) -> Schedule:
    try:
        return Schedule.from_json(payloads.decode(text))
    except ValueError as error:
        raise InvalidInput(f"The job's schedule is damaged: {error}") from None


def place(job_ids: Sequence[int], now: datetime, earlier: Mapping[int, Timing] = {}) -> None:
    """Point the jobs' bookmarks at their first slots after now, so that no edit fires a past slot.

    A job whose timing is what it was `earlier` keeps its place, even if that is overdue.
    """
    found = RecurrentTask.objects.filter(owner_kind=JOB, owner_id__in=job_ids).select_for_update()
    existing = {bookmark.owner_id: bookmark for bookmark in found}
    jobs = Job.objects.filter(id__in=job_ids).annotate(text=Cast("schedule", TextField()))
    first_slot = lru_cache(maxsize=None)(_first_slot)
    new, moved, passed_over = [], [], []
    for job_id, name, uuid, tenant, origin, steps, active, text in jobs.values_list(
        "id", "name", "uuid", "tenant", "origin", "steps", "is_active", "text"
    ):
        bookmark, was = existing.get(job_id), earlier.get(job_id)
        last_slot = bookmark.last_execution_time if bookmark else None
        next_slot = bookmark.next_execution_time if bookmark else None
        if not (next_slot and was and (was.schedule_text, was.is_active) == (text, active)):
            if next_slot and was and (overdue := _overdue(was.schedule_text, next_slot, now)):
                passed_over.append(skips.Skip(job_id, was.version, overdue))
            next_slot = first_slot(text, max(now, last_slot or now), now) if active else None
        # Two tenants may use one name.
        row: dict[str, object] = {"type": _type(origin, steps), "name": str(uuid) if tenant else name}
        row |= {"next_execution_time": next_slot, "change_time": now}
        if bookmark:
            moved.append({"id": bookmark.pk, **row})
        else:
            new.append({"owner_kind": JOB, "owner_id": job_id, **row})
    skips.record(passed_over, now)
    _make_way({(row["type"], row["name"]) for row in (*new, *moved)}, job_ids)
    db.update_rows(RecurrentTask, moved)
    db.insert_rows(RecurrentTask, new)


def of(job: Job) -> QuerySet[RecurrentTask]:
    return RecurrentTask.objects.filter(owner_kind=JOB, owner_id=job.pk)


def rewind(job: Job, slot: datetime) -> None:
    """Make a locked job due at a past slot, unless that was fired or skipped, or the job has run since."""
    on_record = job.runs.filter(Q(slot__gte=slot) | Q(last_slot__gte=slot))
    if (job.last_run_at and job.last_run_at >= slot) or on_record.exists():
        return
    ahead = of(job).exclude(last_execution_time__gte=slot).exclude(next_execution_time__lte=slot)
    ahead.update(next_execution_time=slot)


def remove(job: Job) -> None:
    of(job).delete()


def _first_slot(text: str, after: datetime, now: datetime) -> datetime | None:
    try:
        return schedule_from(text).next_after(after)
    except InvalidInput:
        return now  # Firing puts the fault on record.


def _overdue(text: str, first_unhandled: datetime, now: datetime) -> slots.Stretch | None:
    try:
        return slots.stretch(schedule_from(text), JobRun.SkipReason.MISSED, first_unhandled - TICK, now)
    except InvalidInput:
        return None


def _type(origin: str, steps: object) -> str:
    match origin, steps:
        case (str(), _) if origin == SETTINGS_ORIGIN:
            return CRON
        case (_, [{"type": step_type}, *_]) if step_type == GENERIC_AGENT_STEP:
            return GENERIC_AGENT
    return OTHER


def _make_way(labels: set[tuple[object, object]], job_ids: Sequence[int]) -> None:
    """A job takes the place of a bookmark that was made by hand, or left behind, under its type and name."""
    namesakes = RecurrentTask.objects.filter(
        Q(owner_kind=None) | Q(owner_kind=JOB),
        type__in={kind for kind, _ in labels},
        name__in={name for _, name in labels},
    ).values_list("pk", "owner_id", "type", "name")
    own = set(job_ids)
    if taken := [pk for pk, owner, *label in namesakes if owner not in own and tuple(label) in labels]:
        RecurrentTask.objects.filter(pk__in=taken).delete()
