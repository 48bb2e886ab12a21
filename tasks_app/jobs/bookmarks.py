"""Each job's bookmark, by which a beat finds it when it is due."""

from collections.abc import Collection, Sequence
from datetime import datetime
from functools import lru_cache

from django.db.models import TextField
from django.db.models.functions import Cast

from tasks_app import payloads
from tasks_app.engine import db
from tasks_app.exceptions import InvalidInput
from tasks_app.models import Job, RecurrentTask
from tasks_app.models.jobs import JOB
from tasks_app.schedules import Schedule

# Bookmarks have the types under which `scheduler_db` knows them.
CRON, GENERIC_AGENT, OTHER = "Cron", "GenericAgent", "Job"
SETTINGS_ORIGIN = "settings"
GENERIC_AGENT_STEP = "belfry.generic_agent"


@lru_cache(maxsize=4096)
def schedule_from(text: str) -> Schedule:
    try:
        return Schedule.from_json(payloads.decode(text))
    except ValueError as error:
        raise InvalidInput(f"The job's schedule is damaged: {error}") from None


def place(job_ids: Sequence[int], now: datetime, keep_slots_of: Collection[int] = ()) -> None:
    """Point the jobs' bookmarks at their first slots after now, so that no edit fires a past slot."""
    found = RecurrentTask.objects.filter(owner_kind=JOB, owner_id__in=job_ids).select_for_update()
    existing = {bookmark.owner_id: bookmark for bookmark in found}
    jobs = Job.objects.filter(id__in=job_ids).annotate(text=Cast("schedule", TextField()))
    first_slot = lru_cache(maxsize=None)(_first_slot)
    new, moved = [], []
    for job_id, name, uuid, tenant, origin, steps, active, text in jobs.values_list(
        "id", "name", "uuid", "tenant", "origin", "steps", "is_active", "text"
    ):
        bookmark = existing.get(job_id)
        if bookmark and job_id in keep_slots_of:
            next_slot = bookmark.next_execution_time
        else:
            last_slot = bookmark.last_execution_time if bookmark else None
            next_slot = first_slot(text, max(now, last_slot or now), now) if active else None
        # Two tenants may use one name.
        row: dict[str, object] = {"type": _type(origin, steps), "name": str(uuid) if tenant else name}
        row |= {"next_execution_time": next_slot, "change_time": now}
        if bookmark:
            moved.append({"id": bookmark.pk, **row})
        else:
            new.append({"owner_kind": JOB, "owner_id": job_id, **row})
    _make_way({(row["type"], row["name"]) for row in (*new, *moved)})
    db.update_rows(RecurrentTask, moved)
    db.insert_rows(RecurrentTask, new)


def remove(job: Job) -> None:
    RecurrentTask.objects.filter(owner_kind=JOB, owner_id=job.pk).delete()


def _first_slot(text: str, after: datetime, now: datetime) -> datetime | None:
    try:
        return schedule_from(text).next_after(after)
    except InvalidInput:
        return now  # Firing puts the fault on record.


def _type(origin: str, steps: object) -> str:
    match origin, steps:
        case (str(), _) if origin == SETTINGS_ORIGIN:
            return CRON
        case (_, [{"type": step_type}, *_]) if step_type == GENERIC_AGENT_STEP:
            return GENERIC_AGENT
    return OTHER


def _make_way(labels: set[tuple[object, object]]) -> None:
    """A job takes the place of a bookmark that was made by hand under its type and name."""
    by_hand = RecurrentTask.objects.filter(owner_kind=None, type__in=(CRON, GENERIC_AGENT, OTHER))
    if taken := [pk for pk, *label in by_hand.values_list("pk", "type", "name") if tuple(label) in labels]:
        RecurrentTask.objects.filter(pk__in=taken).delete()
