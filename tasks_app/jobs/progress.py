"""How a run goes on: it starts when its job has room, passes from step to step, and ends.

All of that happens under the lock of its job.
"""

from collections.abc import Iterable
from datetime import UTC, datetime

from django.db.models import Model

from tasks_app.engine import bulk, db, owners, recurrence
from tasks_app.engine.enqueue import Owner, enqueue_all
from tasks_app.engine.outcomes import Outcome
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs import bookmarks, launch, reporting, versions
from tasks_app.models import Job, JobRun, RunStatus
from tasks_app.models.job_runs import JobRunQuerySet
from tasks_app.models.jobs import JOB, Definition, Overlap

Status = JobRun.Status

_STATUSES = {RunStatus.SUCCEEDED: Status.SUCCEEDED, RunStatus.CANCELLED: Status.CANCELLED}
_OF_A_RUN = (
    *("version", "status", "skip_reason", "step", "admitted_at", "started_at", "finished_at"),
    *("duration", "counted_duration", "exit_code", "error"),
)
_OF_A_JOB = ("run_count", "total_duration", "last_run_at", "last_duration", "last_status", "last_error")


def room(overlap: str, max_parallel_runs: int, running: int) -> float:
    """How many more runs of a job may start."""
    return float("inf") if overlap == Overlap.ALLOW else max_parallel_runs - running


def start_waiting(job: Job) -> None:
    """Start the runs of a locked job that were held back, the oldest first, as far as it has room."""
    unfinished = job.runs.unfinished().order_by("id")
    runs = list(unfinished.filter(status=Status.DUE) if job.overlap == Overlap.ALLOW else unfinished)
    waiting = [run for run in runs if run.status == Status.DUE]
    free, now = room(job.overlap, job.max_parallel_runs, len(runs) - len(waiting)), db.now()
    for run in waiting:
        if reason := _reason_not_to_start(job, run):
            run.status, run.skip_reason, run.finished_at = Status.SKIPPED, reason, now
        elif free > 0:
            run.status, run.admitted_at = Status.RUNNING, now
            if not run.was_resumed:
                run.version = job.version  # It has waited, and the job may have been mended meanwhile.
            free -= _launch(run, _definition(run), now)
    _save(JobRun, [run for run in waiting if run.status != Status.DUE], _OF_A_RUN)


def _reason_not_to_start(job: Job, waiting: JobRun) -> str | None:
    if waiting.was_resumed:
        return None
    if job.deleted_at or not job.is_active:
        return JobRun.SkipReason.INACTIVE
    return JobRun.SkipReason.SUSPENDED if waiting.slot and recurrence.suspension() else None


@owners.handler(JOB, can_fail=True)
def _steps_ended(endings: list[Outcome]) -> list[Outcome]:
    by_run = {ending.task.owner_id or 0: ending for ending in endings}
    runs, now = _lock([*by_run]), db.now()
    going = [run for run in runs.values() if not run.finished_at]
    for run in going:
        _go_on(run, by_run[run.pk], now)
    _store(going)
    if missing := by_run.keys() - runs.keys():
        return [by_run[pk] for pk in JobRun.objects.filter(pk__in=missing).values_list("id", flat=True)]
    return []


def unfinished_runs(job_ids: list[int]) -> list[JobRun]:
    """The runs of locked jobs that are not over, once their stored endings have been taken up."""
    unfinished = JobRun.objects.unfinished().filter(job__in=db.listed(job_ids))
    owners.take_up(JOB, [*unfinished.values_list("id", flat=True)])
    return list(unfinished)


def end_abandoned(among: JobRunQuerySet) -> None:
    """End the runs whose task was removed without an outcome. They would hold their jobs back for ever."""
    if not (ids := list(among.abandoned().values_list("id", flat=True))):
        return
    with db.transaction():
        runs = _lock(ids)
        still = JobRun.objects.filter(pk__in=db.listed([*runs])).abandoned()
        ended, now = [runs[pk] for pk in still.values_list("id", flat=True)], db.now()
        for run in ended:
            run.status = Status.CANCELLED if run.cancel_requested else Status.FAILED
            run.error = f"The task of step {run.step + 1} was removed before it ended."
            run.started_at, run.finished_at = run.started_at or run.triggered_at, now
            if run.status == Status.FAILED:
                reporting.fault(run)
        _store(ended)


def _lock(run_ids: list[int]) -> dict[int, JobRun]:
    """Lock the runs with their jobs, leaving out those that are not free."""
    runs = JobRun.objects.filter(pk__in=db.listed(run_ids)).select_related("job")
    locked = runs.annotate(job_on_record=versions.ON_RECORD).select_for_update(skip_locked=True, no_key=True)
    jobs: dict[int, Job] = {}
    for run in locked:
        run.job = jobs.setdefault(run.job_id, run.job)
        run.job.on_record = run.job_on_record
    return {run.pk: run for run in locked}


def _go_on(run: JobRun, ending: Outcome, now: datetime) -> None:
    run.status = _STATUSES.get(ending.status, Status.FAILED)
    if run.started_at is None and ending.started:
        run.started_at = datetime.fromtimestamp(ending.started, UTC)
    elif run.started_at is None and run.status != Status.CANCELLED:
        run.started_at = run.triggered_at  # Its worker was lost, and did not say.
    run.duration = (run.duration or 0) + (ending.duration or 0)
    if run.status == Status.SUCCEEDED and run.step + 1 < len((definition := _definition(run)).steps):
        run.step += 1
        run.status = Status.CANCELLED if run.cancel_requested else Status.RUNNING
        if run.status == Status.RUNNING:
            _launch(run, definition, now)
            return
    run.finished_at, run.error, run.exit_code = now, ending.error, ending.task.exit_code


def _definition(run: JobRun) -> Definition:
    return run.job if run.job.on_record and run.version == run.job.version else run.definition


def _launch(run: JobRun, definition: Definition, now: datetime) -> bool:
    """Enqueue the step that the run is at. If that is damaged, the run fails."""
    owner = Owner(JOB, run.pk, run.step)
    try:
        task = launch.task_for(definition.name, definition.steps, definition.options, owner)
    except InvalidInput as error:
        run.status, run.error, run.finished_at = Status.FAILED, str(error), now
        reporting.fault(run)
        return False
    enqueue_all([task])
    return True


def _store(runs: list[JobRun]) -> None:
    """Save the runs. Those that are over count for their jobs, and make room for others."""
    over = [run for run in runs if run.finished_at]
    for run in over:
        _count(run)
    _save(JobRun, runs, _OF_A_RUN)
    if not (jobs := {run.job_id: run.job for run in over}):
        return
    _save(Job, jobs.values(), _OF_A_JOB)
    bookmarks.note_last_runs([*jobs])
    for job_id in _with_waiting_runs([*jobs]):
        start_waiting(jobs[job_id])


def _count(run: JobRun) -> None:
    """Add a run that has started to its job's counters. One that was resumed counts once."""
    if run.started_at is None:
        return
    job, duration = run.job, run.duration or 0.0
    job.run_count += run.counted_duration is None
    job.total_duration += duration - (run.counted_duration or 0)
    run.counted_duration = duration
    if job.last_run_at is None or run.started_at >= job.last_run_at:
        job.last_run_at, job.last_duration = run.started_at, duration
        job.last_status, job.last_error = run.status, run.error


def _with_waiting_runs(job_ids: list[int]) -> list[int]:
    statement = f"""SELECT DISTINCT job_id FROM {JobRun._meta.db_table}
                    WHERE job_id {db.among(job_ids)} AND finished_at IS NULL AND status = 'due'"""
    return [job_id for (job_id,) in db.query(statement)]


def _save(model: type[Model], instances: Iterable[Model], names: tuple[str, ...]) -> None:
    bulk.update_rows(model, [{name: getattr(each, name) for name in ("id", *names)} for each in instances])
