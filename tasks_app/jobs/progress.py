"""How a run goes on: it starts when its job has room, passes from step to step, and ends.

All of that happens under the lock of its job.
"""

from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import NamedTuple

from django.db.models import Model

from tasks_app.batches import waiting
from tasks_app.engine import bulk, control, db, owners, recurrence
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


def start_waiting(jobs: Collection[Job]) -> None:
    """Start the runs of locked jobs that were held back, the oldest first, as far as there is room."""
    by_id = {job.pk: job for job in jobs}
    if (lines := _lines(by_id)) and _skip_unwanted([by_id[line.job_id] for line in lines]):
        lines = _lines(by_id)
    while free := {line.first_run_id: n for line in lines if (n := line.room(by_id[line.job_id])) > 0}:
        runs, now = list(JobRun.objects.filter(pk__in=db.listed([*free]))), db.now()
        for run in runs:
            run.job, run.status, run.admitted_at = by_id[run.job_id], Status.RUNNING, now
            if not run.was_resumed:
                run.version = run.job.version  # It has waited, and the job may have been mended meanwhile.
        _launch(runs, now)
        _save(JobRun, runs, _OF_A_RUN)
        lines = _lines([run.job_id for run in runs if run.finished_at or free[run.pk] > 1])


class _Line(NamedTuple):
    """The head of a job's waiting runs."""

    job_id: int
    first_run_id: int
    running: int

    def room(self, job: Job) -> float:
        return room(job.overlap, job.max_parallel_runs, self.running)


def _lines(job_ids: Collection[int]) -> list[_Line]:
    """This costs the same however many runs wait: `due` sorts before `running`, as in their index."""
    runs = f"FROM {JobRun._meta.db_table} WHERE job_id = job.id AND finished_at IS NULL"
    first = f"(SELECT CASE status WHEN 'due' THEN id END {runs} ORDER BY status, id LIMIT 1)"
    statement = f"""SELECT id, {first}, (SELECT count(*) {runs} AND status = 'running')
                    FROM {Job._meta.db_table} AS job WHERE id {db.among(job_ids)} AND {first} IS NOT NULL"""
    return [_Line(*row) for row in db.probe(statement)] if job_ids else []


def _skip_unwanted(jobs: list[Job]) -> int:
    """Skip the waiting runs of jobs that are switched off, and waiting slots during a suspension."""

    def skip(of: list[Job], reason: str, **which: bool) -> int:
        unwanted = JobRun.objects.waiting().filter(job__in=of, was_resumed=False, **which)
        return unwanted.update(status=Status.SKIPPED, skip_reason=reason, finished_at=db.now())

    off = [job for job in jobs if job.deleted_at or not job.is_active]
    count = skip(off, JobRun.SkipReason.INACTIVE) if off else 0
    if recurrence.suspension():
        count += skip(jobs, JobRun.SkipReason.SUSPENDED, slot__isnull=False)
    return count


@owners.handler(JOB, can_fail=True)
def _steps_ended(endings: list[Outcome]) -> list[Outcome]:
    by_run = {ending.task.owner_id or 0: ending for ending in endings}
    runs, now = _lock([*by_run]), db.now()
    going = [run for run in runs.values() if not run.finished_at]
    for run in going:
        _go_on(run, by_run[run.pk], now)
    _launch([run for run in going if not (run.finished_at or by_run[run.pk].task.awaited_batch)], now)
    _store(going)
    for run in going:
        if not run.finished_at and (step := by_run[run.pk].task).awaited_batch:
            ids = enqueue_all(
                [waiting.waiter(step.awaited_batch, Owner(JOB, run.pk, run.step), step.options.queue)]
            )
            control.cancel(ids if run.cancel_requested else ())
    return [by_run[pk] for pk in owners.held(JobRun, by_run, runs)]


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
    if run.status == Status.SUCCEEDED and ending.task.awaited_batch:
        run.status = Status.RUNNING
    elif run.status == Status.SUCCEEDED and run.step + 1 < len(_definition(run).steps):
        run.step += 1
        run.status = Status.CANCELLED if run.cancel_requested else Status.RUNNING
    if run.status != Status.RUNNING:
        run.finished_at, run.error, run.exit_code = now, ending.error, ending.task.exit_code


def _definition(run: JobRun) -> Definition:
    return run.job if run.job.on_record and run.version == run.job.version else run.definition


def _launch(runs: list[JobRun], now: datetime) -> None:
    """Enqueue the step that each run is at. If that is damaged, the run fails."""
    tasks = []
    for run in runs:
        definition, owner = _definition(run), Owner(JOB, run.pk, run.step)
        try:
            tasks.append(
                (run.was_resumed and waiting.resumed(owner))
                or launch.task_for(
                    definition.name, definition.steps, definition.options, owner, run.job.tenant_id
                )
            )
        except InvalidInput as error:
            run.status, run.error, run.finished_at = Status.FAILED, str(error), now
            reporting.fault(run)
    enqueue_all(tasks)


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
    start_waiting(jobs.values())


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


def _save(model: type[Model], instances: Iterable[Model], names: tuple[str, ...]) -> None:
    bulk.update_rows(model, [{name: getattr(each, name) for name in ("id", *names)} for each in instances])
