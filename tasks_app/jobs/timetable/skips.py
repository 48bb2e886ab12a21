"""Putting the slots that did not run on record, one row for a stretch of them."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from django.db.models import OuterRef, Subquery

from tasks_app.engine.database import bulk, db
from tasks_app.jobs import keeping, params
from tasks_app.jobs.timetable import follow_up_skips
from tasks_app.jobs.timetable.slots import Stretch
from tasks_app.models import Job, JobRun
from tasks_app.models.job_runs import JobRunQuerySet


class Skip(NamedTuple):
    job_id: int
    version: int
    stretch: Stretch


def record(skips: Sequence[Skip], now: datetime) -> None:
    """A stretch that follows one with the same reason, in the same version, makes that one longer."""
    if not skips:
        return
    open_ended = _last_rows_if_skipped([skip.job_id for skip in skips])
    longer, new = {}, []
    for job_id, version, stretch in sorted(skips, key=lambda skip: skip.stretch.first):
        before = open_ended.get(job_id)
        end = {"last_slot": stretch.last, "finished_at": now}
        missed = stretch.slots if stretch.reason == JobRun.SkipReason.MISSED else None
        if before and (before.skip_reason, before.version) == (stretch.reason, version):
            before.slot_count += stretch.slots
            before.unreported_slots = missed and missed + (before.unreported_slots or 0)
            counts = {"slot_count": before.slot_count, "unreported_slots": before.unreported_slots}
            longer[before.pk] = {"id": before.pk, **counts, **end}
        else:
            open_ended.pop(job_id, None)
            why = {"status": str(JobRun.Status.SKIPPED), "skip_reason": str(stretch.reason)}
            extent = {"slot": stretch.first, "slot_count": stretch.slots, "unreported_slots": missed, **end}
            new.append({"job_id": job_id, "version": version, **why, **extent})
    bulk.update_rows(JobRun, list(longer.values()))
    bulk.insert_rows(JobRun, new)
    followed = Job.objects.followed().filter(id__in=db.id_list([skip.job_id for skip in skips]))
    jobs = {job.pk: job for job in followed.only("name", "tenant", "schedule")}
    follow_up_skips.pass_on(
        [
            follow_up_skips.of_own_slots(jobs[job_id], stretch)
            for job_id, _, stretch in skips
            if job_id in jobs
        ]
    )


def drop(runs: JobRunQuerySet, reason: str) -> int:
    """Skip those of the runs of locked jobs that have yet to start, and return their number."""
    unstarted = runs.waiting().filter(was_resumed=False)
    if not (ids := list(unstarted.values_list("id", flat=True))):
        return 0
    dropped = JobRun.objects.filter(id__in=db.id_list(ids))
    dropped.update(status=JobRun.Status.SKIPPED, skip_reason=reason, finished_at=db.now())
    keeping.note_ends(ids)
    params.forget_secrets(dropped)
    causes = []
    for run in dropped.followed():
        slot = run.slot or run.triggered_at
        causes.append(follow_up_skips.of_own_slots(run.job, Stretch(reason, slot, slot), run.slot_zone))
    follow_up_skips.pass_on(causes)
    return len(ids)


def last_slot_on_record(job: Job) -> datetime | None:
    """The newest slot of the job that has run or was skipped."""
    newest = job.runs.scheduled().order_by("-slot").first()
    return (newest.last_slot or newest.slot) if newest else None


def _last_rows_if_skipped(job_ids: list[int]) -> dict[int, JobRun]:
    newest = JobRun.objects.scheduled().filter(job=OuterRef("pk")).order_by("-slot")
    latest = Job.objects.filter(id__in=db.id_list(job_ids)).values_list(Subquery(newest.values("pk")[:1]))
    rows = JobRun.objects.filter(pk__in=db.id_list([pk for (pk,) in latest if pk]))
    return {run.job_id: run for run in rows.filter(status=JobRun.Status.SKIPPED)}
