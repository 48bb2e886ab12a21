"""Each job's bookmark, by which a beat finds it when it is due."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import NamedTuple

from django.db.models import Q, QuerySet

from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import BOOKMARKS, as_json
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.timetable import skips, slots
from tasks_app.models import Job, JobRun, RecurrentTask
from tasks_app.models.jobs import JOB, Columns
from tasks_app.schedules.wallclock import TICK

# Bookmarks have the types under which `scheduler_db` knows them.
CRON, GENERIC_AGENT, OTHER = "Cron", "GenericAgent", "Job"
SETTINGS_ORIGIN = "settings"
GENERIC_AGENT_STEP = "belfry.generic_agent"
JOB_FIELDS = ("id", "uuid", "tenant_id", "name", "origin", "steps", "schedule", "spread", "is_active")


class Timing(NamedTuple):
    """What a version of a job said about when it runs."""

    since: datetime
    version: int
    schedule_text: str
    is_active: bool
    spread: float | None


def place(jobs: Sequence[Columns], now: datetime, earlier: Mapping[int, Timing] = {}) -> None:
    """Point the bookmarks of jobs, given by their `JOB_FIELDS`, at their first slots after now.

    So no edit fires a past slot. A job with the timing that it had `earlier` keeps its place, overdue or not.
    """
    found = of(*(job["id"] for job in jobs)).select_for_update()
    columns = (
        "id",
        "owner_id",
        "type",
        "name",
        "last_execution_time",
        "next_execution_time",
        "holiday_check_time",
    )
    existing = {bookmark.owner_id: bookmark for bookmark in found.values_list(*columns, named=True)}
    first_times, stretch = cache(_first_times), cache(_stretch)
    new, moved, newly_labelled, passed_over = [], [], [], []
    for job in jobs:
        job_id, text, active = job["id"], as_json(job["schedule"]), job["is_active"]
        bookmark, was = existing.get(job_id), earlier.get(job_id)
        last_slot = bookmark.last_execution_time if bookmark else None
        next_slot, holiday_check = None, bookmark.holiday_check_time if bookmark else None
        if bookmark and bookmark.next_execution_time and was:
            next_slot = bookmark.next_execution_time - slots.offset(job_id, was.spread)
        if not (next_slot and was and (was.schedule_text, was.is_active) == (text, active)):
            unfired = None
            if was and next_slot:
                unfired = stretch(was.schedule_text, JobRun.SkipReason.MISSED, next_slot - TICK, now)
            elif was and not was.is_active:
                since = max(was.since, last_slot or was.since)
                unfired = stretch(was.schedule_text, JobRun.SkipReason.INACTIVE, since, now)
            if was and unfired:
                passed_over.append(skips.Skip(job_id, was.version, unfired))
            next_slot, holiday_check = (
                first_times(text, max(now, last_slot or now), now) if active else (None, None)
            )
        kind, name = label = _label(job)
        if not bookmark or (bookmark.type, bookmark.name) != label:
            newly_labelled.append(label)
        due = next_slot and next_slot + slots.offset(job_id, job["spread"])
        times = {"next_execution_time": due, "holiday_check_time": holiday_check, "change_time": now}
        row = {"type": kind, "name": name, **times}
        if bookmark:
            moved.append({"id": bookmark.id, **row})
        else:
            new.append({"owner_kind": JOB, "owner_id": job_id, **row})
    skips.record(passed_over, now)
    if newly_labelled:
        _make_way(set(newly_labelled), own=existing.keys())
    bulk.update_rows(RecurrentTask, moved)
    bulk.insert_rows(RecurrentTask, new)


def of(*job_ids: int) -> QuerySet[RecurrentTask]:
    return RecurrentTask.objects.filter(owner_kind=JOB, owner_id__in=db.id_list(job_ids))


def note_last_runs(job_ids: Sequence[int]) -> None:
    """Copy how the jobs' last runs went to their bookmarks, where `scheduler_db` shows it."""
    db.query(
        f"""UPDATE {BOOKMARKS} SET (last_worker_status, last_worker_running_time) = (
                SELECT CASE last_status WHEN 'succeeded' THEN 1 ELSE 0 END, last_duration
                FROM {Job._meta.db_table} AS job WHERE job.id = owner_id AND last_run_at IS NOT NULL)
            WHERE owner_kind = %(kind)s AND owner_id {db.among(job_ids)}""",
        kind=JOB,
    )


def rewind(job: Job, slot: datetime) -> None:
    """Make a locked job due at a past slot, unless that was fired or skipped, or the job has run since."""
    if any(past and past >= slot for past in (job.last_run_at, skips.last_slot_on_record(job))):
        return
    due = slot + slots.offset(job.pk, job.spread)
    ahead = of(job.pk).exclude(last_execution_time__gte=slot).exclude(next_execution_time__lte=due)
    ahead.update(next_execution_time=due)


def _first_times(text: str, after: datetime, now: datetime) -> tuple[datetime | None, datetime | None]:
    """The first slot, and the first look for a slot that a holiday has taken."""
    try:
        schedule = slots.schedule_from(text)
    except InvalidInput:
        return now, None  # Firing puts the fault on record.
    return schedule.next_after(after), schedule.next_holiday_check(after)


def _stretch(text: str, reason: str, after: datetime, now: datetime) -> slots.Stretch | None:
    try:
        return slots.stretch(slots.schedule_from(text), reason, after, now)
    except InvalidInput:
        return None


def _label(job: Columns) -> tuple[str, str]:
    """A bookmark's type and name. Two tenants may use one name, so their jobs go by UUID."""
    name = str(job["uuid"]) if job["tenant_id"] else job["name"]
    if job["origin"] == SETTINGS_ORIGIN:
        return CRON, name
    match job["steps"]:
        case [{"type": step_type}, *_] if step_type == GENERIC_AGENT_STEP:
            return GENERIC_AGENT, name
    return OTHER, name


def _make_way(labels: set[tuple[str, str]], own: Collection[int]) -> None:
    """A job takes the place of a bookmark that was made by hand, or left behind, under its type and name."""
    namesakes = RecurrentTask.objects.filter(
        Q(owner_kind=None) | Q(owner_kind=JOB),
        type__in={kind for kind, _ in labels},
        name__in={name for _, name in labels},
    ).values_list("pk", "owner_id", "type", "name")
    if taken := [pk for pk, owner, *label in namesakes if owner not in own and tuple(label) in labels]:
        RecurrentTask.objects.filter(pk__in=db.id_list(taken)).delete()
