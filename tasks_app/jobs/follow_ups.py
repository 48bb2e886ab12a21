"""The runs that other jobs' runs set off as they end."""

from collections import defaultdict
from collections.abc import Collection

from django.db.models import Q

from tasks_app.core.options import MAX_LABEL_LENGTH
from tasks_app.engine import bulk, db
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs import slots
from tasks_app.models import FollowUp, Job, JobRun
from tasks_app.models.jobs import Missed, Overlap
from tasks_app.schedules import After

Status = JobRun.Status


def request(ended: Collection[JobRun]) -> list[int]:
    """Store a waiting run for each follower, without its lock, and return the ids of those jobs."""
    by_name = defaultdict(list)
    for run in ended:
        if run.status in (Status.SUCCEEDED, Status.FAILED) and not run.job.deleted_at:
            by_name[run.job.tenant_id, run.job.name].append(run)
    if not by_name:
        return []
    tenants = Q(job__tenant=None) | Q(job__tenant__in={tenant_id for tenant_id, _ in by_name})
    links = FollowUp.objects.filter(tenants, follows__in={name for _, name in by_name}, job__is_active=True)
    pairs = [
        (link.job, run)
        for link in links.select_related("job")
        for run in by_name.get((link.job.tenant_id, link.follows), ())
        if _follows(link.job, run)
    ]
    rows = [
        {
            "job_id": job.pk,
            "version": job.version,
            "status": str(Status.DUE),
            "trigger": str(JobRun.Trigger.FOLLOW_UP),
            "triggered_by": str(run)[-MAX_LABEL_LENGTH:],
            "slot": run.slot or run.triggered_at,
            "slot_zone": run.slot_zone or slots.zone_of(run.job),
            "backfill_id": run.backfill_id,
        }
        for job, run in sorted(pairs, key=lambda pair: pair[1].pk)
    ]
    bulk.insert_rows(JobRun, rows)
    return [job.pk for job, _ in pairs]


def skip_overlapping(jobs: Collection[Job]) -> None:
    """Apply to the follow-ups that locked jobs have had no room for what `overlap` and `missed` say.

    A backfill's follow-ups all wait, since each stands for a slot that somebody asked for.
    """
    runs = JobRun.objects.waiting().filter(
        trigger=JobRun.Trigger.FOLLOW_UP, was_resumed=False, backfill_id=None
    )
    waiting = defaultdict(list)
    for job_id, run_id in runs.filter(job__in=db.listed([job.pk for job in jobs])).values_list("job", "id"):
        waiting[job_id].append(run_id)
    surplus = []
    for job in jobs:
        line = sorted(waiting[job.pk])
        if job.overlap == Overlap.SKIP:
            surplus += line
        else:
            surplus += line[slots.MAX_CATCH_UP :] if job.missed == Missed.ALL else line[:-1]
    if surplus:
        JobRun.objects.filter(id__in=db.listed(surplus)).update(
            status=Status.SKIPPED, skip_reason=JobRun.SkipReason.OVERLAP, finished_at=db.now()
        )


def _follows(job: Job, run: JobRun) -> bool:
    try:
        schedule = slots.schedule_of(job)
    except InvalidInput:
        return False
    succeeded = run.status == Status.SUCCEEDED
    return isinstance(schedule, After) and schedule.follows(succeeded, run.finished_at or run.triggered_at)
