"""How a run goes on: it starts when its job has room, passes from step to step, and ends.

All of that happens under the lock of its job.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from django.db.models import Model, Q

from tasks_app.batches import waiting
from tasks_app.core import registry
from tasks_app.engine import control, duties, recurrence
from tasks_app.engine.database import bulk, db
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.settling import history, owners
from tasks_app.engine.tasks.new_tasks import Owner
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs import keeping, params
from tasks_app.jobs.defining import versions
from tasks_app.jobs.following import follow_ups, open_slots
from tasks_app.jobs.monitoring import reporting
from tasks_app.jobs.steps import launch
from tasks_app.jobs.timetable import bookmarks, skips, slots
from tasks_app.models import Job, JobRun, JobVersion, OpenSlot, RunStatus
from tasks_app.models.job_runs import COULD_NOT_RUN, CUT_OFF, UNATTENDED, JobRunQuerySet
from tasks_app.models.jobs import JOB, Definition, Overlap

Status = JobRun.Status

UNATTENDED_SECONDS = 2

_UNATTENDED = (JobRun.objects.filter(UNATTENDED), OpenSlot.objects.filter(has_news=True))
_STATUSES = {RunStatus.SUCCEEDED: Status.SUCCEEDED, RunStatus.CANCELLED: Status.CANCELLED}
# The columns that change as a run is admitted, as a step ends, and as a run counts for its job.
_OUTCOME = ("status", "finished_at", "exit_code", "error")
_ADMISSION = (*_OUTCOME, "version", "admitted_at")
_PROGRESS = (*_OUTCOME, "step", "awaited_batch", "started_at", "duration", "counted_duration")
_COUNTERS = (
    *("run_count", "total_duration", "last_success_at"),
    *("last_run_at", "last_duration", "last_status", "last_error"),
)
# All that starting its runs reads of a job. Loading the rest would take as long again.
JOB_FIELDS = (
    *("name", "tenant", "version", "is_active", "deleted_at", "steps", "options", "schedule"),
    *("overlap", "missed", "max_parallel_runs", "ping_urls", "params"),
)
_RUN_FIELDS = (
    *(*_PROGRESS, "job", "version", "trigger", "was_resumed", "follows_request", "cancel_requested"),
    *("slot", "slot_zone", "triggered_at", "backfill_id", "params", "given_params"),
)


def room(overlap: str, max_parallel_runs: int, running: int) -> float:
    """How many more runs of a job may start."""
    return float("inf") if overlap == Overlap.ALLOW else max_parallel_runs - running


def start_waiting(jobs: Collection[Job]) -> None:
    """Start the runs of locked jobs that were held back, the oldest first, as far as there is room."""
    by_id = {job.pk: job for job in jobs}
    if (lines := _lines(by_id)) and _skip_unwanted([by_id[line.job_id] for line in lines]):
        lines = _lines(by_id)
    while free := [(line, n) for line in lines if (n := line.room(by_id[line.job_id])) > 0]:
        ids = [run_id for line, count in free for run_id in line.first_runs(count)]
        runs = list(JobRun.objects.filter(pk__in=db.id_list(ids)).only(*_RUN_FIELDS).order_by("id"))
        now = db.now()
        for run in runs:
            run.job, run.status, run.admitted_at = by_id[run.job_id], Status.RUNNING, now
            if not run.was_resumed:
                run.version = run.job.version  # It has waited, and the job may have been mended meanwhile.
            reporting.changed(run.job, run.pk, run.status)
        _launch(runs, now, retry_batches=True)
        _save(JobRun, runs, _ADMISSION)
        _pass_on(damaged := [run for run in runs if run.finished_at])
        lines = _lines([run.job_id for run in damaged])


def start_if_free(job_ids: Sequence[int]) -> None:
    """Start the waiting runs of those jobs that nobody holds. `start_unattended` comes back for the rest."""
    chosen = Job.with_deleted.filter(id__in=db.id_list(job_ids)).order_by("id")
    versions.record_external_changes(chosen.filter(deleted_at=None))
    jobs = list(chosen.select_for_update(skip_locked=True, no_key=True))
    open_slots.review(jobs)
    start_waiting(jobs)
    follow_ups.skip_overlapping(jobs)


@duties.every(UNATTENDED_SECONDS, if_any=_UNATTENDED)
def start_unattended() -> None:
    runs, news = (rows.values_list("job", flat=True) for rows in _UNATTENDED)
    if ids := list(runs.union(news)):
        with db.transaction():
            start_if_free(ids)


class _Line(NamedTuple):
    """The head of a job's waiting runs."""

    job_id: int
    first_run_id: int
    second_run_id: int | None
    running: int

    def room(self, job: Job) -> float:
        return room(job.overlap, job.max_parallel_runs, self.running)

    def first_runs(self, count: float) -> Iterable[int]:
        if count == 1 or self.second_run_id is None:
            return [self.first_run_id]
        ids = JobRun.objects.waiting().filter(job=self.job_id).order_by("id").values_list("id", flat=True)
        return ids if count == float("inf") else ids[: int(count)]


def _lines(job_ids: Collection[int]) -> list[_Line]:
    """This costs the same however many runs wait: `due` sorts before `running`, as in their index."""
    runs = f"FROM {JobRun._meta.db_table} WHERE job_id = job.id AND finished_at IS NULL"
    first, second = (
        f"(SELECT CASE status WHEN 'due' THEN id END {runs} ORDER BY status, id LIMIT 1 OFFSET {place})"
        for place in (0, 1)
    )
    statement = f"""SELECT id, {first}, {second}, (SELECT count(*) {runs} AND status = 'running')
                    FROM {Job._meta.db_table} AS job WHERE id {db.among(job_ids)} AND {first} IS NOT NULL"""
    return [_Line(*row) for row in db.probe(statement)] if job_ids else []


def _skip_unwanted(jobs: list[Job]) -> int:
    """Skip the waiting runs of jobs that are switched off, and waiting slots during a suspension."""

    def skip(of: list[Job], reason: str, *which: Q) -> int:
        return skips.drop(JobRun.objects.filter(*which, job__in=of), reason) if of else 0

    count = skip([job for job in jobs if job.deleted_at], JobRun.SkipReason.DELETED)
    count += skip([job for job in jobs if not job.is_active], JobRun.SkipReason.INACTIVE)
    if suspension := recurrence.suspension():
        suspended = [job for job in jobs if job.pk not in (suspension.exempt_jobs or ())]
        unasked = Q(trigger__in=[JobRun.Trigger.SCHEDULE, JobRun.Trigger.FOLLOW_UP], backfill_id=None)
        count += skip(suspended, JobRun.SkipReason.SUSPENDED, unasked)
    return count


@owners.handler(JOB, can_fail=True)
def _steps_ended(endings: list[Outcome]) -> list[Outcome]:
    by_run = {ending.task.owner_id or 0: ending for ending in endings}
    runs, now = _lock([*by_run]), db.now()
    going = [run for run in runs.values() if not run.finished_at]
    definitions = _definitions([run for run in going if by_run[run.pk].status == RunStatus.SUCCEEDED])
    for run in going:
        _go_on(run, by_run[run.pk], definitions, now)
    _launch([run for run in going if not run.finished_at], now)
    _store(going)
    if unwanted := [run.pk for run in going if run.cancel_requested and not run.finished_at]:
        control.cancel(control.owned_ids(JOB, *unwanted))  # Their waiters, and with those their batches.
    return [by_run[pk] for pk in owners.locked_elsewhere(JobRun, by_run, runs)]


def end_abandoned(among: JobRunQuerySet) -> None:
    """End the runs whose task was removed without an outcome. They would hold their jobs back for ever."""
    if not (ids := list(among.abandoned().values_list("id", flat=True))):
        return
    with db.transaction():
        runs = _lock(ids)
        still = JobRun.objects.filter(pk__in=db.id_list([*runs])).abandoned()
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
    runs = JobRun.objects.filter(pk__in=db.id_list(run_ids)).select_related("job")
    runs = runs.only(*_RUN_FIELDS, *(f"job__{name}" for name in JOB_FIELDS + _COUNTERS))
    locked = runs.annotate(job_on_record=versions.ON_RECORD).select_for_update(skip_locked=True, no_key=True)
    jobs: dict[int, Job] = {}
    for run in locked:
        run.job = jobs.setdefault(run.job_id, run.job)
        run.job.on_record = run.job_on_record
    return {run.pk: run for run in locked}


def _go_on(run: JobRun, ending: Outcome, definitions: Mapping[int, Definition], now: datetime) -> None:
    run.status = _STATUSES.get(ending.status, Status.FAILED)
    if run.started_at is None and ending.started:
        run.started_at = datetime.fromtimestamp(ending.started, UTC)
    elif run.started_at is None and run.status != Status.CANCELLED:
        run.started_at = run.triggered_at  # Its worker was lost, and did not say.
    run.duration = (run.duration or 0) + (ending.duration or 0)
    if run.status == Status.SUCCEEDED:
        run.awaited_batch = ending.task.awaited_batch
        if run.awaited_batch:
            run.status = Status.RUNNING
        elif run.step + 1 < len(definitions[run.pk].steps):
            run.step += 1
            run.status = Status.CANCELLED if run.cancel_requested else Status.RUNNING
    if run.status != Status.RUNNING:
        run.finished_at, run.error, run.exit_code = now, ending.error, _exit_code(ending)


def _exit_code(ending: Outcome) -> int | None:
    if ending.task.exit_code is not None:
        return ending.task.exit_code
    if ending.status == RunStatus.FAILED and registry.lookup(ending.task.type) is None:
        return COULD_NOT_RUN
    return CUT_OFF if ending.status == RunStatus.LOST else None


def _definitions(runs: list[JobRun]) -> Mapping[int, Definition]:
    """What each run goes by, which for most is its job as it stands."""
    found: dict[int, Definition] = {
        run.pk: run.job for run in runs if run.job.on_record and run.version == run.job.version
    }
    found |= versions.of_runs([run for run in runs if run.pk not in found])
    if lost := next((run for run in runs if run.pk not in found), None):
        raise JobVersion.DoesNotExist(f"Version {lost.version} of the job is gone.")
    return found


def _launch(runs: list[JobRun], now: datetime, *, retry_batches: bool = False) -> None:
    """Enqueue the step that each run is at, or its waiter. If the step is damaged, the run fails."""
    tasks, outdated, definitions = [], [], _definitions(runs)
    for run in runs:
        definition, owner = definitions[run.pk], Owner(JOB, run.pk, run.step)
        try:
            task = launch.task_for(
                definition.name, definition.steps, definition.options, run.step, run.job.tenant_id
            )
            values = params.complete(definition.params, run.given_params)
        except InvalidInput as error:
            run.status, run.error, run.finished_at = Status.FAILED, str(error), now
            run.exit_code = COULD_NOT_RUN
            reporting.fault(run)
            continue
        if (shown := params.shown(values)) != run.params:  # It starts or resumes in a later version.
            outdated.append({"id": run.pk, "params": params.stored(shown)})
        if run.awaited_batch:
            tasks.append(waiting.waiter(run.awaited_batch, owner, task.options.queue, retry=retry_batches))
        else:
            zone = run.slot_zone or slots.zone_of(definition)
            tasks.append(launch.for_run(task, owner, run.slot or run.triggered_at, zone, values))
    bulk.update_rows(JobRun, outdated)
    enqueue_all(tasks)


def _store(runs: list[JobRun]) -> None:
    """Save the runs. Those that are over count for their jobs, and make room for others."""
    over = [run for run in runs if run.finished_at]
    counted = {run.job_id: run.job for run in over if _count(run)}
    _save(JobRun, runs, _PROGRESS)
    if counted:
        _save(Job, counted.values(), _COUNTERS)
        bookmarks.note_last_runs([*counted])
    # Steps that succeeded were trimmed at once, so only a run that has failed before has more to let go.
    history.trim_owned(JOB, [run.pk for run in over if run.was_resumed and run.status == Status.SUCCEEDED])
    unresumable = (run for run in over if run.status == Status.SUCCEEDED or run.job.deleted_at)
    if spent := [run.pk for run in unresumable if run.given_params]:
        params.forget_secrets(JobRun.objects.filter(id__in=db.id_list(spent)))
    _pass_on(over)
    start_waiting([run.job for run in over])


def _pass_on(over: list[JobRun]) -> None:
    """Tell whoever follows runs, be it code or other jobs, that these have ended."""
    keeping.note_ends([run.pk for run in over if keeping.may_have_keep(run)])
    for run in over:
        reporting.changed(run.job, run.pk, run.status)
    tell_followers(over)


def tell_followers(over: Collection[JobRun]) -> None:
    if followers := follow_ups.request(over):
        start_if_free(followers)


def _count(run: JobRun) -> bool:
    """Add a run to its job's counters, unless it never started. One that was resumed counts once."""
    if run.started_at is None:
        return False
    job, duration = run.job, run.duration or 0.0
    job.run_count += run.counted_duration is None
    job.total_duration += duration - (run.counted_duration or 0)
    run.counted_duration = duration
    if run.status == Status.SUCCEEDED:
        job.last_success_at = run.finished_at
    if job.last_run_at is None or run.started_at >= job.last_run_at:
        job.last_run_at, job.last_duration = run.started_at, duration
        job.last_status, job.last_error = run.status, run.error
    return True


def _save(model: type[Model], instances: Iterable[Model], names: tuple[str, ...]) -> None:
    bulk.update_rows(model, [{name: getattr(each, name) for name in ("id", *names)} for each in instances])
