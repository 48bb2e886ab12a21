"""What people can do to rows. Each change commits together with its entry in the action log.

The caller finds the rows with `access.visible`, and asks `access` whether the user may act at all.
"""

from collections.abc import Collection, Sequence
from functools import cache, partial

from django.db.models import Model
from django.db.models.functions import Now

from tasks_app import jobs
from tasks_app.batches.batch import Batch
from tasks_app.celery.canvases.handle import Canvas
from tasks_app.engine import control
from tasks_app.engine.database import db
from tasks_app.engine.settling import history
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import BelfryError, WrongState
from tasks_app.jobs.defining import definitions
from tasks_app.jobs.running import runs as job_runs
from tasks_app.models import (
    ApiToken,
    FutureTask,
    Job,
    JobRun,
    Notification,
    RunStatus,
    TaskBatch,
    TaskCanvas,
    TaskRun,
    Tenant,
    WorkerTask,
    WorkflowRun,
)
from tasks_app.models.runs import OPEN_FAILURE
from tasks_app.operations import wording
from tasks_app.operations.accounts import access
from tasks_app.operations.accounts.access import User
from tasks_app.operations.acting import action_log, consequences, objections
from tasks_app.operations.acting.bulk_action import Caveat, Remarks, action
from tasks_app.run_steps import why_not_resumable
from tasks_app.workflows.running import control as workflow_runs
from tasks_app.workflows.running import restarting

OVER = "over already"


def _left_out(rows: Sequence[Model], changed: Collection[int], reason: str) -> Remarks:
    return {row.pk: reason for row in rows if row.pk not in changed}


@action(
    "Cancel",
    "Cancelled",
    objection=objections.to_cancelling_task,
    consequences=consequences.of_cancelling_tasks,
)
def cancel_tasks(user: User, tasks: Sequence[WorkerTask | FutureTask]) -> Remarks:
    ids = [task.pk for task in tasks]
    with_owners = consequences.ended_with_tasks(ids)
    live = control.cancel_live(ids)
    # One that was running may have ended otherwise by now, so only the history can say which are cancelled.
    ended = TaskRun.objects.filter(task_id__in=db.id_list([*live]), final=True, status=RunStatus.CANCELLED)
    running = live - {*ended.values_list("task_id", flat=True)}
    stopping = Caveat(", which had started and may yet finish")
    caveats: Remarks = {pk: Caveat(also.caveat) for pk, also in with_owners.items()}
    return caveats | dict.fromkeys(running, stopping) | _left_out(tasks, live, OVER)


@action("Run now", "Brought forward", objection=objections.to_hastening)
def hasten_tasks(user: User, tasks: Sequence[FutureTask]) -> Remarks:
    return _left_out(tasks, control.hasten([task.pk for task in tasks]), "due already")


@action("Retry", "Retried", objection=objections.to_retrying)
def retry_tasks(user: User, runs: Sequence[TaskRun]) -> Remarks:
    answers = control.retry_many([run.pk for run in runs])
    return {pk: str(answer) for pk, answer in answers.items() if isinstance(answer, BelfryError)}


@action("Dismiss", "Dismissed", objection=objections.to_dismissing)
def dismiss_failures(user: User, runs: Sequence[TaskRun]) -> Remarks:
    locked = (
        TaskRun.objects.filter(id__in=db.id_list([run.pk for run in runs])).order_by("id").select_for_update()
    )
    # As a filter, the condition would have the database read the whole index of open failures.
    ids = [
        pk for pk, is_open in locked.annotate(is_open=OPEN_FAILURE).values_list("id", "is_open") if is_open
    ]
    TaskRun.objects.filter(id__in=db.id_list(ids)).update(dismissed_at=Now())
    return _left_out(runs, {*ids}, "retried or dismissed meanwhile")


def retry_edited(user: User, run: TaskRun, call: NewTask, via: str = "") -> WorkerTask:
    """Let an edited call take the run's place, in its canvas too. Return a stand-in for its row."""
    with db.transaction():
        task = WorkerTask(id=control.retry(run.pk, call), type=call.type)
        action_log.record(user, [run], f"Retried with edits{via}, as task {task.pk}.")
    return task


def retry_as(user: User, run: TaskRun, task: WorkerTask) -> None:
    """Note that an edited task, enqueued in this transaction, takes the place of one that did not succeed."""
    if not TaskRun.objects.filter(pk=run.pk, retried_as=None).update(retried_as=task.pk):
        raise WrongState(f"Task {run.task_id} has been retried already, so nothing was enqueued.")
    history.trim([run.pk])
    action_log.record(user, [run], f"Retried with edits, as task {task.pk}.")


@action("Run now", "Queued", objection=objections.to_running_job)
def run_jobs(user: User, rows: Sequence[Job]) -> Remarks:
    return _requested(rows, job_runs.run_many([job_runs.Request(job) for job in rows], by=user))


def _requested(rows: Sequence[Model], answers: list[job_runs.Granted | str]) -> Remarks:
    held, remarks = _held([each.run_id for each in answers if not isinstance(each, str)]), {}
    for row, answer in zip(rows, answers, strict=True):
        if isinstance(answer, str):
            remarks[row.pk] = answer
        elif not answer.is_new:
            remarks[row.pk] = "such a run is waiting already"
        elif answer.run_id in held:
            remarks[row.pk] = held[answer.run_id]
    return remarks


def _held(run_ids: Collection[int]) -> Remarks:
    held = JobRun.objects.waiting().filter(id__in=db.id_list([*run_ids])).values_list("id", flat=True)
    return dict.fromkeys(held, Caveat(" behind an earlier run"))


@action("Activate", "Activated", objection=objections.to_activating)
def activate_jobs(user: User, rows: Sequence[Job]) -> None:
    jobs.switch_many(rows, is_active=True, by=user)


@action("Deactivate", "Deactivated", objection=objections.to_deactivating)
def deactivate_jobs(user: User, rows: Sequence[Job]) -> None:
    jobs.switch_many(rows, is_active=False, by=user)


@action("Delete", "Deleted")
def delete_jobs(user: User, rows: Sequence[Job]) -> Remarks:
    may_write = cache(partial(access.may_write, user))
    allowed = [job for job in rows if may_write(tuple(wording.step_types(job.steps)))]
    forbidden = _left_out(rows, {job.pk for job in allowed}, "with steps that you may not write")
    return definitions.delete_many(allowed) | forbidden


@action("Move to a tenant", "Moved", objection=objections.to_moving)
def move_jobs(user: User, rows: Sequence[Job], tenant: Tenant | None) -> Remarks:
    return definitions.move_many(rows, tenant, by=user)


@action("Resume", "Resumed", objection=objections.to_resuming_job_run)
def resume_job_runs(user: User, runs: Sequence[JobRun]) -> Remarks:
    return _resumed(runs, current_version=False)


@action(
    "Resume in the current version",
    "Resumed in the current version",
    objection=objections.to_resuming_as_mended,
)
def resume_job_runs_as_mended(user: User, runs: Sequence[JobRun]) -> Remarks:
    return _resumed(runs, current_version=True)


def _resumed(runs: Sequence[JobRun], *, current_version: bool) -> Remarks:
    refusals = job_runs.resume_many(runs, current_version=current_version)
    return _held([run.pk for run in runs]) | refusals


@action("Run the job again", "Repeated", objection=objections.to_repeating_job_run)
def repeat_job_runs(user: User, runs: Sequence[JobRun]) -> Remarks:
    wanted = [job_runs.Request(run.job, run.slot, run.given_params) for run in runs]
    return _requested(runs, job_runs.run_many(wanted, by=user))


@action("Cancel", "Cancelled", objection=objections.to_cancelling_run)
def cancel_job_runs(user: User, runs: Sequence[JobRun]) -> Remarks:
    return _left_out(runs, job_runs.cancel_many([run.pk for run in runs]), OVER)


@action("Cancel the backfill", "Cancelled the backfill of", objection=objections.to_cancelling_backfill)
def cancel_backfills(user: User, runs: Sequence[JobRun]) -> Remarks:
    cancelled = {each for each in {run.backfill_id for run in runs} if each and jobs.cancel_backfill(each)}
    return {run.pk: "its backfill is over" for run in runs if run.backfill_id not in cancelled}


@action("Resume", "Resumed", objection=why_not_resumable, consequences=consequences.of_resuming_workflow_runs)
def resume_workflow_runs(user: User, runs: Sequence[WorkflowRun]) -> Remarks:
    return workflow_runs.resume_many([run.pk for run in runs])


@action(
    "Start again",
    "Started a new run in the place of",
    objection=why_not_resumable,
    singly=True,
    consequences=consequences.of_starting_again,
)
def restart_workflow_runs(user: User, runs: Sequence[WorkflowRun]) -> Remarks:
    remarks = {}
    for run in WorkflowRun.objects.filter(pk__in=[each.pk for each in runs]):
        if reason := restarting.why_not(run):
            remarks[run.pk] = reason
        elif not restarting.start_again(run):
            remarks[run.pk] = "started again already"
    return remarks


@action("Cancel", "Cancelled", objection=objections.to_cancelling_run)
def cancel_workflow_runs(user: User, runs: Sequence[WorkflowRun]) -> Remarks:
    return _left_out(runs, workflow_runs.cancel_many([run.pk for run in runs]), OVER)


@action(
    "Retry the failed members",
    "Retried the failed members of",
    objection=objections.to_retrying_batch,
    singly=True,
)
def retry_batches(user: User, rows: Sequence[TaskBatch]) -> Remarks:
    return {row.pk: "nothing to retry" for row in rows if not Batch.get(row.pk).retry_failed()}


@action("Cancel", "Cancelled", objection=objections.to_cancelling_batch, singly=True)
def cancel_batches(user: User, rows: Sequence[TaskBatch]) -> Remarks:
    return {row.pk: OVER for row in rows if not Batch.get(row.pk).cancel()}


@action("Resume", "Resumed", objection=objections.to_resuming_canvas, singly=True)
def resume_canvases(user: User, rows: Sequence[TaskCanvas]) -> Remarks:
    return {row.pk: "nothing to retry" for row in rows if not Canvas(row.pk).resume()}


@action("Cancel", "Cancelled", objection=objections.to_cancelling_canvas, singly=True)
def cancel_canvases(user: User, rows: Sequence[TaskCanvas]) -> Remarks:
    return {row.pk: OVER for row in rows if not Canvas(row.pk).cancel()}


@action("Mark as read", "Marked as read", objection=objections.to_marking_read)
def mark_read(user: User, rows: Sequence[Notification]) -> None:
    """Only an operator's reading ends the health check's alarm for a mail that was refused."""
    chosen = Notification.objects.filter(id__in=db.id_list([row.pk for row in rows]))
    if access.is_operator(user):
        chosen.unread_by_operators().update(read_at=Now(), read_by_member=None)
    else:
        chosen.unread().update(read_at=Now(), read_by_member=True)


@action("Revoke", "Revoked", objection=objections.to_revoking)
def revoke_tokens(user: User, tokens: Sequence[ApiToken]) -> None:
    ApiToken.objects.filter(id__in=db.id_list([each.pk for each in tokens])).revoke()
