"""The states that people see, each with its one name and the condition that finds its rows."""

from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import NamedTuple

from django.db.models import Q

from tasks_app import conf, jobs
from tasks_app.batches.members import WAITER
from tasks_app.core import registry
from tasks_app.engine.claiming import rescue
from tasks_app.engine.database import db
from tasks_app.jobs.timetable.slots import has_slots
from tasks_app.models import (
    Beat,
    FutureTask,
    Job,
    JobRun,
    RunStatus,
    TaskBatch,
    Worker,
    WorkerTask,
    WorkflowRun,
)
from tasks_app.models.job_runs import UNFINISHED
from tasks_app.models.runs import FAILURES, OPEN_FAILURE
from tasks_app.models.tasks import PARKED, READY, RUNNING
from tasks_app.operations import clock, wording
from tasks_app.workflows.messages import CALL_SUFFIX


class TaskState(StrEnum):
    """The state of a task that is not over, as pages show it.

    It is finer than the `TaskStatus` that code gets: to that, a retrying task is scheduled, a held one is
    waiting, and one that is being cancelled is running.
    """

    SCHEDULED = "scheduled"
    RETRYING = "retrying"
    WAITING = "waiting"
    HELD = "held"
    RUNNING = "running"
    CANCELLING = "cancelling"


class Condition(NamedTuple):
    label: str
    rows: Q


# The index of unsuccessful runs serves only a query that repeats its condition.
_UNSUCCESSFUL = ~Q(status=RunStatus.SUCCEEDED)
FAILED = _UNSUCCESSFUL & Q(status__in=sorted(FAILURES))
# A task that waits for a batch or a workflow's run puts itself off until that ends, which is no retry.
RETRYING = Q(is_retry=True) & ~Q(type=WAITER) & ~Q(type__endswith=CALL_SUFFIX)

# What each list can be narrowed to, by the name that a URL gives.
DUE_TASKS: dict[str, Condition] = {
    TaskState.RUNNING: Condition("Running", RUNNING),
    TaskState.WAITING: Condition("Waiting", READY),
    TaskState.HELD: Condition("Held by a limit", PARKED),
}
TASK_RUNS = {
    "failures": Condition("Any failure", FAILED),
    "final": Condition("Failed for good", FAILED & Q(final=True, retried_as=None)),
    "open": Condition("To retry or dismiss", OPEN_FAILURE),
    **{
        each.value: Condition(each.label, Q(status=each) & (Q() if each == "succeeded" else _UNSUCCESSFUL))
        for each in RunStatus
    },
}
JOBS = {
    "active": Condition("Active", Q(is_active=True)),
    "inactive": Condition("Inactive", Q(is_active=False)),
    "running": Condition("Due or running", Q(id__in=JobRun.objects.unfinished().values("job"))),
    "failing": Condition("Last run failed", Q(is_active=True, last_status=JobRun.Status.FAILED)),
}
JOB_RUNS = {
    "unfinished": Condition("Due or running", UNFINISHED),
    **{
        each.value: Condition(each.label, Q(status=each))
        for each in JobRun.Status
        if each not in ("due", "running")
    },
}
BATCHES = {each.value: Condition(each.label, Q(status=each)) for each in TaskBatch.Status}
WORKFLOW_RUNS = {
    "unfinished": Condition("Unfinished", Q(finished_at=None)),
    "waiting": Condition("Waiting for an event", ~Q(waits_for="")),
    **{
        each.value: Condition(each.label, Q(status=each))
        for each in WorkflowRun.Status
        if each in WorkflowRun.OVER
    },
}


def of_task(task: WorkerTask | FutureTask) -> TaskState:
    if isinstance(task, FutureTask):
        return TaskState.RETRYING if task.is_retry and not awaited_by(task) else TaskState.SCHEDULED
    if task.lock_token is not None:
        return TaskState.CANCELLING if task.cancelled else TaskState.RUNNING
    return TaskState.HELD if task.parked else TaskState.WAITING


def awaited_by(task: WorkerTask | FutureTask) -> str | None:
    """What a task that sleeps is waiting for, if it is not a time."""
    if not isinstance(task, FutureTask):
        return None
    if task.type == WAITER:
        return "its batch"
    return "its run" if task.is_retry and task.type.endswith(CALL_SUFFIX) else None


def note_silent_workers(rows: Iterable[object]) -> None:
    """Answer `has_silent_worker` for the tasks of a list, in one statement."""
    running = [row for row in rows if isinstance(row, WorkerTask) and row.lock_token is not None]
    held = rescue.claimed_by_silent_workers().filter(id__in=db.id_list([task.pk for task in running]))
    silent = {*held.values_list("id", flat=True)} if running else set()
    for task in running:
        vars(task)["has_silent_worker"] = task.pk in silent


def has_silent_worker(task: object) -> bool:
    """Whether it counts as running, though its worker has been silent for long enough to be given up."""
    if "has_silent_worker" not in vars(task):
        note_silent_workers([task])
    return bool(vars(task).get("has_silent_worker"))


def of_tasks(ids: Collection[int]) -> dict[int, TaskState]:
    """The states of those that are not over."""
    later = FutureTask.objects.filter(id__in=ids).only("type", "is_retry")
    due = WorkerTask.objects.filter(id__in=ids).only("lock_token", "cancelled", "parked")
    tasks: list[WorkerTask | FutureTask] = [*later, *due]
    return {task.pk: of_task(task) for task in tasks}


def of_jobs(rows: Collection[Job]) -> dict[int, str]:
    """As `jobs.statuses`, but a job is `waiting` only if its time will come, and it can run then."""
    statuses: dict[int, str] = {**jobs.statuses(rows)}
    for job in rows:
        if statuses[job.pk] != jobs.JobStatus.WAITING:
            continue
        types = wording.step_types(job.steps)
        if not (wording.is_schedule(job.schedule) and types and all(map(registry.lookup, types))):
            statuses[job.pk] = "broken"
        elif job.schedule["kind"] == "manual":
            statuses[job.pk] = "manual"
        elif job.next_run_at is None and has_slots(job):
            statuses[job.pk] = "expired"
    return statuses


def of_service(service: Worker | Beat) -> str:
    silence = (clock.now() - service.last_seen).total_seconds()
    if silence > conf.LOCK_TIMEOUT.value:
        return "silent"
    return "stopping" if isinstance(service, Worker) and service.is_stopping else "alive"


def of_job_runs(stored: dict[int, str]) -> dict[int, str]:
    """Correct stored statuses, by id: a run that no worker has taken up is due, as its job is."""
    admitted = JobRun.objects.filter(id__in=[pk for pk in stored if stored[pk] == JobRun.Status.RUNNING])
    runs = admitted.filter(status=JobRun.Status.RUNNING).with_progress().only("id")
    return stored | {run.pk: JobRun.Status.DUE for run in runs if not run.has_begun}
