"""What a job is doing now, in one word."""

from collections.abc import Iterable
from enum import StrEnum

from tasks_app.engine.database import db
from tasks_app.jobs.timetable import bookmarks, slots
from tasks_app.models import Job, JobRun


class JobStatus(StrEnum):
    INACTIVE_RUNNING = "inactive-running"
    INACTIVE = "inactive"
    RUNNING = "running"
    DUE = "due"
    DONE = "done"
    WAITING = "waiting"


def statuses(jobs: Iterable[Job]) -> dict[int, JobStatus]:
    """Return the status of each job by its id. Jobs that come `with_next_run` save a query."""
    by_id = {job.pk: job for job in jobs}
    if bare := [job.pk for job in by_id.values() if not hasattr(job, "next_run_at")]:
        next_runs = dict(bookmarks.of(*bare).values_list("owner_id", "next_execution_time"))
        for job_id in bare:
            by_id[job_id].next_run_at = next_runs.get(job_id)
    runs = JobRun.objects.filter(job__in=db.id_list(list(by_id)))
    held = set(runs.unfinished().values_list("job", flat=True).distinct())
    running = {run.job_id for run in runs.under_way().with_progress().only("job") if run.has_begun}
    now = db.now()

    def status_of(job: Job) -> JobStatus:
        if not job.is_active:
            return JobStatus.INACTIVE_RUNNING if job.pk in running else JobStatus.INACTIVE
        if job.pk in running:
            return JobStatus.RUNNING
        if job.pk in held or (job.next_run_at and job.next_run_at <= now):
            return JobStatus.DUE
        over = job.next_run_at is None and slots.has_slots(job) and job.last_status == JobRun.Status.SUCCEEDED
        return JobStatus.DONE if over else JobStatus.WAITING

    return {job_id: status_of(job) for job_id, job in by_id.items()}
