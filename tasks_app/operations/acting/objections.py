"""Why an action does not apply to a row as it stands, or None if it does.

A reason follows "Skipped 3 runs:" as well as "Skipped “nightly”:".
"""

from tasks_app.batches.batch import Batch
from tasks_app.celery.canvases.snapshot import CanvasSnapshot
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
    WorkerTask,
    WorkflowRun,
)
from tasks_app.models.workflows import WORKFLOW
from tasks_app.run_steps import EMPTIED, why_not_resumable


def to_cancelling_task(task: WorkerTask | FutureTask) -> str | None:
    return "told to stop already" if isinstance(task, WorkerTask) and task.cancelled else None


def to_hastening(task: WorkerTask | FutureTask) -> str | None:
    if isinstance(task, WorkerTask):
        return "due already"
    return "the timer of a workflow run" if task.owner_kind == WORKFLOW and not task.is_retry else None


def to_retrying(run: TaskRun) -> str | None:
    if run.status in (RunStatus.SUCCEEDED, RunStatus.FORWARDED):
        return run.get_status_display().lower()
    if not run.final:
        return "followed by another attempt"
    if run.owner_step is not None:
        return f"part of a {run.owner_kind}, whose run can be resumed instead"
    return "retried already" if run.retried_as else None


def to_dismissing(run: TaskRun) -> str | None:
    if run.status == RunStatus.CANCELLED:
        return "cancelled"
    return to_retrying(run) or ("dismissed already" if run.dismissed_at else None)


def to_running_job(job: Job) -> str | None:
    if job.deleted_at:
        return "the job has been deleted"
    return None if job.is_active else "the job is inactive"


def to_activating(job: Job) -> str | None:
    return "active already" if job.is_active else None


def to_deactivating(job: Job) -> str | None:
    return None if job.is_active else "inactive already"


def to_moving(job: Job) -> str | None:
    return f"maintained by {job.origin}, which would make it anew" if job.origin else None


def to_cancelling_run(run: JobRun | WorkflowRun) -> str | None:
    if run.finished_at:
        return "over already"
    if run.status == WorkflowRun.Status.UNDOING:
        return "being undone"
    return "told to stop already" if isinstance(run, JobRun) and run.cancel_requested else None


def to_repeating_job_run(run: JobRun) -> str | None:
    if run.emptied_at and run.given_params is not None:
        return EMPTIED
    return to_running_job(run.job) if run.finished_at else "not over yet"


def to_resuming_job_run(run: JobRun) -> str | None:
    return why_not_resumable(run) or to_running_job(run.job)


def to_resuming_as_mended(run: JobRun) -> str | None:
    return "in the current version already" if run.version == run.job.version else to_resuming_job_run(run)


def to_cancelling_backfill(run: JobRun) -> str | None:
    return "part of no backfill" if run.backfill_id is None else None


def to_retrying_batch(batch: TaskBatch) -> str | None:
    return None if Batch.get(batch.pk).counts.failed else "nothing to retry"


def to_cancelling_batch(batch: TaskBatch) -> str | None:
    return "over already" if batch.finished_at else "told to stop already" if batch.is_cancelled else None


def to_resuming_canvas(canvas: TaskCanvas) -> str | None:
    return None if CanvasSnapshot.of(canvas).failures else "nothing to retry"


def to_cancelling_canvas(canvas: TaskCanvas) -> str | None:
    return None if CanvasSnapshot.of(canvas).is_under_way() else "over already"


def to_marking_read(notification: Notification) -> str | None:
    is_alarm = notification.read_by_member and notification.delivery == Notification.Delivery.REFUSED
    return "read already" if notification.read_at and not is_alarm else None


def to_revoking(token: ApiToken) -> str | None:
    return "revoked already" if token.revoked_at else None
