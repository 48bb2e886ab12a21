"""Why something does not run, worked out as the page is drawn, so that it shows when all else is down."""

from collections.abc import Iterator
from typing import Any

from tasks_app.core import registry
from tasks_app.engine import control, queues, recurrence
from tasks_app.models import Beat, FutureTask, Job, JobRun, WorkerTask
from tasks_app.models.jobs import JOB


def live_step(owner_kind: str, owner_id: int) -> WorkerTask | FutureTask | None:
    """The task that works for a job's or a workflow's run."""
    ids = control.owned_ids(owner_kind, owner_id)
    return control.live_task(min(ids)) if ids else None


def not_begun(run_ids: list[int]) -> set[int]:
    """Those of the admitted runs that no worker has taken up. They show as due, as their jobs do."""
    admitted = JobRun.objects.filter(id__in=run_ids, status=JobRun.Status.RUNNING).with_progress()
    return {run.pk for run in admitted.only("id") if not run.has_begun}


def with_shown_status(runs: list[JobRun]) -> list[JobRun]:
    due = not_begun([run.pk for run in runs if run.status == JobRun.Status.RUNNING])
    for run in runs:
        vars(run)["shown_status"] = JobRun.Status.DUE if run.pk in due else run.status
    return runs


def state_of(task: WorkerTask | FutureTask) -> str:
    if isinstance(task, FutureTask):
        return "retrying" if task.is_retry else "scheduled"
    if task.lock_token is not None:
        return "cancelling" if task.cancelled else "running"
    return "held" if task.parked else "waiting"


def of_task(task: WorkerTask | FutureTask) -> list[str]:
    return list(_obstacles_to_task(task))


def of_job(job: Job) -> list[str]:
    return list(_obstacles_to_job(job))


def _obstacles_to_task(task: WorkerTask | FutureTask) -> Iterator[str]:
    state = state_of(task)
    if state in ("running", "cancelling"):
        return
    if state == "held":
        yield f"It waits its turn: at most {task.max_running} of its kind may run at once."
    if queues.is_paused(task.queue):
        yield f"The queue “{task.queue}” is paused."
    if not queues.is_served(task.queue):
        yield f"No worker serves the queue “{task.queue}”."
    if task.unknown_since:
        yield f"A worker did not know the type “{task.type}”. It may be running older code."


def _obstacles_to_job(job: Job) -> Iterator[str]:
    if not job.is_active:
        yield "This job is inactive, so it starts neither by its schedule nor by hand."
    if job.next_run_at and recurrence.suspension():
        yield "The scheduler is suspended, so this job's slots are skipped."
    if job.next_run_at and not Beat.objects.alive().exists():
        yield "No beat is running, so no schedule fires."
    for task_type in step_types(job.steps):
        if registry.lookup(task_type) is None:
            yield f"There is no task type “{task_type}” here. It may have been renamed or removed."
    oldest = job.runs.unfinished().filter(status="running").order_by("id").first()
    if oldest and (step := live_step(JOB, oldest.pk)):
        yield from _obstacles_to_task(step)


def stored_steps(steps: object) -> list[dict[str, Any]]:
    """The steps that can be read, even of a row that was damaged from outside."""
    listed = steps if isinstance(steps, list) else []
    return [step for step in listed if isinstance(step, dict) and isinstance(step.get("type"), str)]


def step_types(steps: object) -> list[str]:
    return list(dict.fromkeys(step["type"] for step in stored_steps(steps)))
