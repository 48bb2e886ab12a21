"""Putting on record why a job did not follow others for a slot, and telling those that follow it in turn."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from tasks_app.engine.database import bulk, db
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.timetable import links, slots
from tasks_app.jobs.timetable.slots import Stretch
from tasks_app.models import Job, JobRun, OpenSlot
from tasks_app.schedules.wallclock import TICK

Reason = JobRun.SkipReason

# Of one skipped stretch, so many of the newest slots are examined for a job that waits for all.
MOST_SLOTS_OPENED = 1000


class Skipped(NamedTuple):
    job: Job
    stretch: Stretch
    zone: str
    slot_before: datetime | None  # A stretch on record that ends there, for the same cause, grows.
    detail: str = ""


def of_own_slots(job: Job, stretch: Stretch, zone: str | None = None) -> Skipped:
    before = None
    with suppress(InvalidInput):
        before = slots.schedule_of(job).previous(stretch.first - TICK)
    return Skipped(job, stretch, zone or slots.zone_of(job), before)


def for_follower(follower: Job, cause: Skipped, detail: str) -> Skipped:
    if not follower.is_active:
        return cause._replace(job=follower, stretch=cause.stretch._replace(reason=Reason.INACTIVE), detail="")
    return cause._replace(job=follower, stretch=cause.stretch._replace(reason=Reason.UNMET), detail=detail)


def was_skipped(name: str, reason: str) -> str:
    label = Reason(reason).label
    return f"“{name}” was skipped: {label[0].lower()}{label[1:]}"


def record(skipped: Sequence[Skipped]) -> None:
    _store(skipped)
    pass_on(skipped)


def pass_on(skipped: Sequence[Skipped]) -> None:
    """These are on record. The jobs that follow them will not run for those slots either."""
    seen: set[tuple[int, int, datetime]] = set()  # A circle that was written with SQL must end too.
    while skipped and (followers := links.followers_by_leader([each.job for each in skipped])):
        now, theirs = db.now(), []
        to_open: list[tuple[Job, datetime, str]] = []
        for cause in skipped:
            for follower, after in followers[cause.job.pk]:
                if (step := (cause.job.pk, follower.pk, cause.stretch.first)) in seen:
                    continue
                seen.add(step)
                if after.is_in_force(now) and after.waits_for_all:
                    to_open += [
                        (follower, slot, cause.zone) for slot in _slots_within(cause.stretch, follower)
                    ]
                elif after.is_in_force(now):
                    detail = was_skipped(cause.job.name, cause.stretch.reason)
                    theirs.append(for_follower(follower, cause, detail))
        open_slots(to_open)
        _store(skipped := theirs)


def open_slots(news: Iterable[tuple[Job, datetime, str]]) -> None:
    """Have jobs that wait for all look at these slots, each given with its zone. This takes no lock."""
    rows = [{"job_id": job.pk, "slot": slot, "slot_zone": zone} for job, slot, zone in dict.fromkeys(news)]
    bulk.insert_rows(OpenSlot, rows)


def _slots_within(stretch: Stretch, follower: Job) -> set[datetime]:
    if stretch.slots == 1:
        return {stretch.first}
    is_open = OpenSlot.objects.filter(job=follower, slot__range=(stretch.first, stretch.last))
    found = set(is_open.values_list("slot", flat=True))
    with suppress(InvalidInput):
        shared = links.upstream(follower.tenant_id, [follower])[follower.name].slots
        found.update(islice(shared.back_from(stretch.last, stretch.first), MOST_SLOTS_OPENED))
    return found


def _store(skipped: Sequence[Skipped]) -> None:
    """Store skipped stretches, each as an extension of the row before it if it has the same cause.

    The jobs need not be locked. If another process has locked that row to extend it, we begin a new row and
    do not wait.
    """
    if not skipped:
        return
    earlier = JobRun.objects.filter(
        job__in=db.id_list([each.job.pk for each in skipped]),
        trigger=JobRun.Trigger.FOLLOW_UP,
        last_slot__in={each.slot_before for each in skipped if each.slot_before},
    )
    ending_at: dict[tuple[object, ...], list[JobRun]] = defaultdict(list)
    for run in earlier.select_for_update(skip_locked=True, no_key=True):
        ending_at[run.job_id, run.version, run.skip_reason, run.skip_detail, run.last_slot].append(run)
    now, changed = db.now(), {}
    for job, stretch, zone, slot_before, detail in sorted(skipped, key=lambda each: each.stretch.first):
        cause = job.pk, job.version, str(stretch.reason), detail
        if before := ending_at.get((*cause, slot_before)):
            run = before.pop()
        else:
            run = JobRun(job_id=job.pk, version=job.version, slot=stretch.first, slot_zone=zone, slot_count=0)
            run.skip_reason, run.skip_detail = stretch.reason, detail
            run.status, run.trigger = JobRun.Status.SKIPPED, JobRun.Trigger.FOLLOW_UP
        run.last_slot, run.slot_count, run.finished_at = stretch.last, run.slot_count + stretch.slots, now
        ending_at[*cause, run.last_slot].append(run)
        changed[id(run)] = run
    grown = ("id", "last_slot", "slot_count", "finished_at")
    bulk.update_rows(
        JobRun, [{name: getattr(run, name) for name in grown} for run in changed.values() if run.pk]
    )
    JobRun.objects.bulk_create(run for run in changed.values() if not run.pk)
