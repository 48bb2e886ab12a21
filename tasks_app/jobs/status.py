"""What a job is doing now, in one word."""

from collections.abc import Iterable
from enum import StrEnum

from tasks_app.engine import db
from tasks_app.models import Job, JobRun


class JobStatus(StrEnum):
    INACTIVE_RUNNING = "inactive-running"
    INACTIVE = "inactive"
    RUNNING = "running"
    DUE = "due"
    DONE = "done"
    WAITING = "waiting"


def statuses(jobs: Iterable[Job]) -> dict[int, JobStatus]:
    """Return the status of each job by its id, in two queries. The jobs must come `with_next_run`."""
    by_id = {job.pk: job for job in jobs}
    unfinished = JobRun.objects.unfinished().filter(job__in=db.listed(list(by_id))).with_progress()
    held = {run.job_id for run in unfinished}
    running = {run.job_id for run in unfinished if run.has_begun and run.status == JobRun.Status.RUNNING}
    now = db.now()

    def status_of(job: Job) -> JobStatus:
        if not job.is_active:
            return JobStatus.INACTIVE_RUNNING if job.pk in running else JobStatus.INACTIVE
        if job.pk in running:
            return JobStatus.RUNNING
        if job.pk in held or (job.next_run_at and job.next_run_at <= now):
            return JobStatus.DUE
        over = job.next_run_at is None and _has_slots(job) and job.last_status == JobRun.Status.SUCCEEDED
        return JobStatus.DONE if over else JobStatus.WAITING

    return {job_id: status_of(job) for job_id, job in by_id.items()}


def _has_slots(job: Job) -> bool:
    return isinstance(job.schedule, dict) and job.schedule.get("kind") not in ("manual", "autorun")
