"""The life of a run: it starts when its job has room, goes from step to step, and ends."""

from datetime import UTC, datetime
from typing import Any

from django.db import transaction

from tasks_app.engine import control, db, hooks, recurrence
from tasks_app.engine.enqueue import enqueue_all
from tasks_app.engine.outcomes import Outcome
from tasks_app.exceptions import NotFound, WrongState
from tasks_app.handle import wait_for
from tasks_app.jobs import bookmarks, definitions, fields, launch, reporting, versions
from tasks_app.jobs.definitions import JobReference
from tasks_app.models import Job, JobRun, RunStatus
from tasks_app.models.job_runs import JobRunQuerySet
from tasks_app.models.jobs import JOB, Overlap

Status, Trigger = JobRun.Status, JobRun.Trigger
_ENDINGS = {RunStatus.SUCCEEDED: Status.SUCCEEDED, RunStatus.CANCELLED: Status.CANCELLED}


def run(job: JobReference, *, by: Any = None, trigger: str = Trigger.MANUAL) -> JobRun:
    """Run an active job as soon as it has room. Asking again while that run is held back adds no other."""
    with transaction.atomic():
        pk = definitions.lock(job).pk
        versions.record_external_changes(Job.objects.filter(pk=pk))
        current = Job.objects.get(pk=pk)
        if not current.is_active:
            raise WrongState(f"The job {current.name!r} is inactive. Activate it first.")
        held_back = current.runs.unfinished().filter(status=Status.DUE, slot=None, started_at=None)
        requested = held_back.first() or current.runs.create(
            version=current.version, status=Status.DUE, trigger=trigger, triggered_by=fields.username(by)
        )
        start_waiting(current)
        return get_run(requested)


def get_run(run: JobRun | int) -> JobRun:
    if found := JobRun.objects.filter(pk=run.pk if isinstance(run, JobRun) else run).first():
        return found
    raise NotFound(f"There is no run {run}.")


def wait(run: JobRun | int, timeout: float | None = None) -> JobRun:
    """Return the run when it is over, however it ended. Raise WaitTimeout after `timeout` seconds."""
    pk = get_run(run).pk
    wait_for(lambda: not JobRun.objects.unfinished().filter(pk=pk).exists(), timeout, f"Run {pk}")
    return get_run(pk)


def resume(run: JobRun | int) -> JobRun:
    """Take up a failed or cancelled run again at the step where it ended, in the version that it ran."""
    with transaction.atomic():
        job = definitions.lock(get_run(run).job)
        current = get_run(run)
        if current.status not in (Status.FAILED, Status.CANCELLED):
            raise WrongState(f"Run {current.pk} is {current.status}; only a failed or cancelled one resumes.")
        if not job.versions.filter(version=current.version).exists():
            raise WrongState(f"Version {current.version} of the job has been purged. Run the job anew.")
        JobRun.objects.filter(pk=current.pk).update(
            status=Status.DUE, finished_at=None, error="", exit_code=None, cancel_requested=False
        )
        start_waiting(job, even_if_off=current.pk)
        return get_run(current)


def cancel(run: JobRun | int) -> bool:
    """End a run, interrupting its step. No later step starts. Return False if it was over already."""
    found = get_run(run)
    unfinished = JobRun.objects.unfinished().filter(pk=found.pk)
    with db.transaction():
        _lock_jobs({found.job_id})
        if unfinished.filter(status=Status.DUE).update(status=Status.CANCELLED, finished_at=db.now()):
            return True
        if not unfinished.update(cancel_requested=True):
            return False
    if not control.cancel_owned(JOB, found.pk):
        end_abandoned(JobRun.objects.filter(pk=found.pk))
    return True


def end_abandoned(among: JobRunQuerySet) -> None:
    """End the runs whose task was removed without an outcome. They would hold their jobs back for ever."""
    if not (job_ids := set(among.abandoned().values_list("job", flat=True))):
        return
    with db.transaction():
        jobs = _lock_jobs(job_ids)
        for each in among.abandoned().filter(job__in=job_ids):
            each.status = Status.CANCELLED if each.cancel_requested else Status.FAILED
            each.error = f"The task of step {each.step + 1} was removed before it ended."
            each.started_at, each.finished_at = each.started_at or each.triggered_at, db.now()
            _finish(jobs[each.job_id], each)
            if each.status == Status.FAILED:
                reporting.fault(each)


def room(overlap: str, max_parallel_runs: int, running: int) -> float:
    """How many more runs of a job may start."""
    return float("inf") if overlap == Overlap.ALLOW else max_parallel_runs - running


def start_waiting(job: Job, even_if_off: int | None = None) -> None:
    """Start the runs of a locked job that were held back, the oldest first, as far as it has room."""
    unfinished = list(job.runs.unfinished().order_by("id"))
    waiting = [each for each in unfinished if each.status == Status.DUE]
    free = room(job.overlap, job.max_parallel_runs, len(unfinished) - len(waiting))
    for each in waiting:
        if each.pk != even_if_off and (reason := _reason_not_to_start(job, each)):
            each.status, each.skip_reason, each.finished_at = Status.SKIPPED, reason, db.now()
        elif free > 0:
            free -= 1
            each.status, each.admitted_at = Status.RUNNING, db.now()
            if each.started_at is None:
                each.version = job.version  # It has waited, and the job may have been mended meanwhile.
            enqueue_all([launch.step_task(each.definition, each.pk, each.step)])
        else:
            continue
        each.save(update_fields=["status", "skip_reason", "admitted_at", "finished_at", "version"])


def _reason_not_to_start(job: Job, waiting: JobRun) -> str | None:
    if waiting.started_at:
        return None
    if job.deleted_at or not job.is_active:
        return JobRun.SkipReason.INACTIVE
    return JobRun.SkipReason.SUSPENDED if waiting.slot and recurrence.suspension() else None


def _lock_jobs(ids: set[int]) -> dict[int, Job]:
    locked = Job.with_deleted.filter(pk__in=ids).order_by("id").select_for_update(no_key=True)
    return {job.pk: job for job in locked}


@hooks.owner(JOB)
def _steps_ended(endings: list[Outcome]) -> None:
    owners = JobRun.objects.unfinished().filter(pk__in=[ending.task.owner_id or 0 for ending in endings])
    jobs = _lock_jobs(set(owners.values_list("job", flat=True)))
    runs = {each.pk: each for each in owners}
    now = db.now()
    for ending in endings:
        if current := runs.get(ending.task.owner_id or 0):
            _go_on(jobs[current.job_id], current, ending, now)


def _go_on(job: Job, run: JobRun, ending: Outcome, now: datetime) -> None:
    if run.started_at is None and ending.started:
        run.started_at = datetime.fromtimestamp(ending.started, UTC)
    elif run.started_at is None and ending.status is not RunStatus.CANCELLED:
        run.started_at = run.triggered_at  # Its worker was lost, and did not say.
    run.duration = (run.duration or 0) + (ending.duration or 0)
    run.status = _ENDINGS.get(ending.status, Status.FAILED)
    if run.status == Status.SUCCEEDED:
        definition = job if run.version == job.version and len(job.steps) == 1 else run.definition
        if run.step + 1 < len(definition.steps):
            run.step += 1
            run.status = Status.CANCELLED if run.cancel_requested else Status.RUNNING
            if run.status == Status.RUNNING:
                enqueue_all([launch.step_task(definition, run.pk, run.step)])
                run.save()
                return
    run.finished_at, run.error, run.exit_code = now, ending.error, ending.task.exit_code
    _finish(job, run)


def _finish(job: Job, run: JobRun) -> None:
    if run.started_at:
        _count(job, run)
    run.save()
    start_waiting(job)


def _count(job: Job, run: JobRun) -> None:
    """Add a run to its job's counters. One that was resumed counts once."""
    duration = run.duration or 0.0
    job.run_count += run.counted_duration is None
    job.total_duration += duration - (run.counted_duration or 0)
    run.counted_duration = duration
    changed = ["run_count", "total_duration"]
    if job.last_run_at is None or (run.started_at and run.started_at >= job.last_run_at):
        job.last_run_at, job.last_duration = run.started_at, duration
        job.last_status, job.last_error = run.status, run.error
        changed += ["last_run_at", "last_duration", "last_status", "last_error"]
        bookmarks.of(job).update(
            last_worker_status=int(run.status == Status.SUCCEEDED), last_worker_running_time=duration
        )
    job.save(update_fields=changed)
