"""What people can do. Each change commits together with its entry in the action log.

The caller finds the rows with `access.visible`, and asks `access` whether the user may act at all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from django.db.models import Model
from django.db.models.functions import Now

from tasks_app import jobs
from tasks_app.batches.batch import Batch
from tasks_app.core.limits import MOST
from tasks_app.engine import control, db, queues, recurrence
from tasks_app.engine.gate import overrides, waking
from tasks_app.exceptions import BelfryError, InvalidInput, NotFound, WrongState
from tasks_app.jobs.fields import username
from tasks_app.jobs.runs import Time, why_not_in_current_version
from tasks_app.models import (
    ApiToken,
    FutureTask,
    Job,
    JobRun,
    LimitOverride,
    Notification,
    Queue,
    Suspension,
    TaskBatch,
    TaskRun,
    WorkerTask,
    WorkflowRun,
)
from tasks_app.operations import action_log, limits, wording
from tasks_app.operations.access import User
from tasks_app.workflows import WorkflowHandle

M = TypeVar("M", bound=Model)
# By primary key, why rows were left as they were.
Refusals = dict[int, str]

ROWS_TOGETHER = 100


@dataclass(frozen=True)
class Action(Generic[M]):
    """Something to do to rows. Its verb may refuse some by returning why, or all with a BelfryError."""

    verb: Callable[[User, Sequence[M]], Refusals | None]
    label: str
    done: str
    offered: Callable[[M], object]
    # With this, a row that is not `offered` is refused in these words, and the others go in sets.
    # Without it, each row goes to the verb alone, which gives its own reasons.
    unfit: str

    def perform(self, user: User, rows: Sequence[M], via: str = "") -> Refusals:
        with db.transaction():
            refused = self.verb(user, rows) or {}
            action_log.record(user, [row for row in rows if row.pk not in refused], f"{self.done}{via}.")
        return refused

    def apply(self, user: User, rows: Sequence[M]) -> tuple[list[M], list[str]]:
        """Return the rows that were changed, and the reason for each that was not.

        They commit a few at a time, so the log tells how far a request got that was cut short.
        """
        refusals = {row.pk: self.unfit.format(row) for row in rows if self.unfit and not self.offered(row)}
        fitting, size = [row for row in rows if row.pk not in refusals], ROWS_TOGETHER if self.unfit else 1
        for start in range(0, len(fitting), size):
            group = fitting[start : start + size]
            try:
                refusals |= self.perform(user, group)
            except BelfryError as refusal:
                refusals |= {row.pk: str(refusal) for row in group}
        return [row for row in rows if row.pk not in refusals], list(refusals.values())


def action(
    label: str, done: str, offered: Callable[..., object] = lambda row: True, unfit: str = ""
) -> Callable[[Callable[[User, Sequence[M]], Refusals | None]], Action[M]]:
    return lambda verb: Action(verb, label, done, offered, unfit)


def _can_resume(run: JobRun | WorkflowRun) -> bool:
    return run.status in (run.Status.FAILED, run.Status.CANCELLED)


def _can_retry(run: TaskRun) -> bool:
    return run.final and run.status != "succeeded" and run.owner_step is None and not run.retried_as


@action("Cancel", "Cancelled", unfit="“{}” is cancelled already.")
def cancel_tasks(user: User, tasks: Sequence[WorkerTask | FutureTask]) -> None:
    if not control.cancel([task.pk for task in tasks]):
        raise WrongState("Nothing was left to cancel.")


@action(
    "Retry",
    "Retried",
    _can_retry,
    "“{}” succeeded, was tried again already, or is a step of a job or a workflow.",
)
def retry_tasks(user: User, runs: Sequence[TaskRun]) -> Refusals:
    answers = control.retry_many([run.pk for run in runs])
    return {pk: str(answer) for pk, answer in answers.items() if isinstance(answer, BelfryError)}


@action("Run now", "Started", lambda job: job.is_active)
def run_jobs(user: User, rows: Sequence[Job]) -> None:
    for job in rows:
        jobs.run(job, by=user)


@action("Activate", "Activated", lambda job: not job.is_active, "“{}” is activated already.")
def activate_jobs(user: User, rows: Sequence[Job]) -> None:
    jobs.switch_many(rows, is_active=True, by=user)


@action("Deactivate", "Deactivated", lambda job: job.is_active, "“{}” is deactivated already.")
def deactivate_jobs(user: User, rows: Sequence[Job]) -> None:
    jobs.switch_many(rows, is_active=False, by=user)


@action("Resume", "Resumed", _can_resume)
def resume_job_runs(user: User, runs: Sequence[JobRun]) -> None:
    for run in runs:
        jobs.resume(run)


def _can_resume_as_mended(run: JobRun) -> bool:
    return _can_resume(run) and run.version != run.job.version and not why_not_in_current_version(run)


@action("Resume in the current version", "Resumed in the current version", _can_resume_as_mended)
def resume_job_runs_as_mended(user: User, runs: Sequence[JobRun]) -> None:
    for run in runs:
        jobs.resume(run, current_version=True)


@action("Run the job again", "Repeated", lambda run: run.finished_at and run.job.is_active)
def repeat_job_runs(user: User, runs: Sequence[JobRun]) -> None:
    for run in runs:
        jobs.run(run.job, slot=run.slot, by=user)


@action("Cancel", "Cancelled", lambda run: not run.finished_at)
def cancel_job_runs(user: User, runs: Sequence[JobRun]) -> Refusals:
    return {run.pk: f"Run {run.pk} was over already." for run in runs if not jobs.cancel(run)}


def _has_live_backfill(run: JobRun) -> bool:
    return bool(run.backfill_id and JobRun.objects.unfinished().filter(backfill_id=run.backfill_id).exists())


@action("Cancel the backfill", "Cancelled the backfill of", _has_live_backfill)
def cancel_backfills(user: User, runs: Sequence[JobRun]) -> Refusals:
    idle = [run for run in runs if not (run.backfill_id and jobs.cancel_backfill(run.backfill_id))]
    return {run.pk: "It belongs to no backfill that is still going." for run in idle}


def run_job_for_slot(user: User, job: Job, slot: Time) -> JobRun:
    with db.transaction():
        run = jobs.run(job, slot=slot, by=user)
        action_log.record(
            user, [job], f"Started for the slot {wording.slot(job, run.slot or run.triggered_at)}."
        )
    return run


def backfill_job(
    user: User, job: Job, start: Time, end: Time, rerun: bool = False, previewed: str | None = None
) -> jobs.Backfill:
    """With the `fingerprint` of a preview, run those very slots or none."""
    with db.transaction():
        backfill = jobs.backfill(job, start, end, rerun=rerun, by=user)
        if previewed not in (None, backfill.fingerprint):
            raise WrongState(
                "Nothing was started, since the slots to run are no longer those of the preview."
            )
        if backfill.id:
            action_log.record(
                user, [job], f"Started backfill {backfill.id}. {wording.backfill(job, backfill)[0]}"
            )
    return backfill


@action("Resume", "Resumed", _can_resume)
def resume_workflow_runs(user: User, runs: Sequence[WorkflowRun]) -> None:
    for run in runs:
        WorkflowHandle.of(run).resume()


@action("Cancel", "Cancelled", lambda run: not run.finished_at and run.status != run.Status.UNDOING)
def cancel_workflow_runs(user: User, runs: Sequence[WorkflowRun]) -> Refusals:
    return {run.pk: f"{run} was over already." for run in runs if not WorkflowHandle.of(run).cancel()}


@action(
    "Retry the failed members", "Retried the failed members of", lambda row: Batch.get(row.pk).counts.failed
)
def retry_batches(user: User, rows: Sequence[TaskBatch]) -> Refusals:
    return {row.pk: f"{row} has nothing to retry." for row in rows if not Batch.get(row.pk).retry_failed()}


@action("Cancel", "Cancelled", lambda row: not (row.finished_at or row.is_cancelled))
def cancel_batches(user: User, rows: Sequence[TaskBatch]) -> Refusals:
    return {row.pk: f"{row} was over already." for row in rows if not Batch.get(row.pk).cancel()}


@action("Mark as read", "Marked as read", lambda row: not row.read_at, "“{}” is marked as read already.")
def mark_read(user: User, rows: Sequence[Notification]) -> None:
    Notification.objects.unread().filter(id__in=db.listed([row.pk for row in rows])).update(read_at=Now())


@action("Revoke", "Revoked")
def revoke_tokens(user: User, tokens: Sequence[ApiToken]) -> Refusals:
    stored = ApiToken.objects.all()
    return {
        each.pk: f"“{each}” is revoked already." for each in tokens if not stored.filter(pk=each.pk).revoke()
    }


# Each switch returns what it has entered in the log.


def pause_queue(user: User, queue: str) -> str:
    with db.transaction():
        queues.pause(queue)
        return _logged(user, Queue(queue), f"Paused the queue “{queue}”. Tasks that are running will finish.")


def resume_queue(user: User, queue: str) -> str:
    with db.transaction():
        queues.resume(queue)
        return _logged(user, Queue(queue), f"Resumed the queue “{queue}”.")


def override_limit(user: User, name: str, size: int | None) -> str:
    """Give a limit another size on all workers. 0 holds all of its tasks, and None ends the override."""
    if not (limit := next((each for each in limits.states() if each.name == name), None)):
        raise NotFound(f"There is no limit “{name[:300]}” now.")
    if size is not None and not limit.is_adjustable:
        raise InvalidInput(f"The limit “{name}” has no size to change.")
    if size is not None and not 0 <= size <= MOST:
        raise InvalidInput(f"The size of a limit is from 0 to {MOST:,}, not {size}.")
    with db.transaction():
        overrides.set_size(name, size)
        waking.after_commit(waking.wake_all)
        done = f"Reset the limit “{name}”." if size is None else f"Set the limit “{name}” to {size:,}."
        return _logged(user, LimitOverride(name), done)


def suspend_scheduler(user: User, via: str = "", exempt: Sequence[Job] = ()) -> str:
    with db.transaction():
        if not recurrence.suspend(username(user), [job.pk for job in exempt]):
            raise WrongState("The scheduler is suspended already.")
        but = f", but for {', '.join(map(str, exempt))}" if exempt else ""
        return _logged(user, Suspension.objects.latest("id"), f"Suspended{via or ' the scheduler'}{but}.")


def resume_scheduler(user: User, via: str = "") -> str:
    with db.transaction():
        if not recurrence.resume():
            raise WrongState("The scheduler is not suspended.")
        return _logged(user, Suspension.objects.latest("id"), f"Resumed{via or ' the scheduler'}.")


def _logged(user: User, subject: Model, message: str) -> str:
    action_log.record(user, [subject], message)
    return message
