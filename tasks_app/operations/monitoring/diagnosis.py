"""Why something does not run, worked out when it is asked, so that it shows when all else is down."""

from collections.abc import Iterator
from datetime import timedelta
from enum import StrEnum

from django.template.defaultfilters import pluralize

from tasks_app.celery.periodic import schedulers
from tasks_app.core import registry
from tasks_app.core.durations import format_duration
from tasks_app.engine import queues, recurrence
from tasks_app.engine.gate import overrides
from tasks_app.jobs.defining import references
from tasks_app.jobs.monitoring import unknown_holidays
from tasks_app.jobs.timetable import links
from tasks_app.models import Beat, FutureTask, Job, WorkerTask
from tasks_app.models.jobs import JOB
from tasks_app.models.tasks import RUNNING
from tasks_app.operations import amounts, clock, states, wording
from tasks_app.operations.accounts import access
from tasks_app.operations.monitoring import health
from tasks_app.operations.reading import limits, schedules, task_rows
from tasks_app.operations.states import TaskState

# Up to this, a wait needs no explaining.
PROMPTLY = timedelta(seconds=2)
SILENT_WORKER = (
    "Its worker has gone silent, so it may no longer be running. "
    "Unless that reports again, the next worker to look ends this attempt as lost."
)


class Obstacle(StrEnum):
    PAUSED = "The queue “{queue}” is paused."
    NO_WORKER = "No worker serves the queue “{queue}”."
    NO_WORKER_FOR_CALLS = (
        "No worker takes Celery's calls from the queue “{queue}”. As on plain Celery, one must name it in -Q."
    )
    INACTIVE = "This job is inactive, so it starts neither by its schedule nor by hand."
    SUSPENDED = "The scheduler is suspended, so this job's slots are skipped."
    NO_BEAT = "No beat is running, so no schedule fires."
    ONLY_ANOTHER_BEAT = "No beat of Belfry's is running, so no job fires. The project's own beat fires none."


def absences() -> Iterator[str]:
    """The health check waits until work is overdue. Somebody who is looking wants to know before."""
    if cause := health.why_no_worker():
        yield (
            f"{cause}, so no task runs."
            if cause == health.NO_WORKER
            else f"{cause}, so no further task starts."
        )
    if not Beat.objects.alive().exists() and (
        schedules.any_is_set() or schedules.unseen_periodic_tasks().exists()
    ):
        yield _no_beat()


def _no_beat() -> Obstacle:
    return Obstacle.NO_BEAT if schedulers.project_has_ours() else Obstacle.ONLY_ANOTHER_BEAT


def of_queue(queue: str, *, is_celery_call: bool = False) -> Iterator[Obstacle]:
    if queues.is_paused(queue):
        yield Obstacle.PAUSED
    if not queues.is_served(queue):
        yield Obstacle.NO_WORKER
    elif is_celery_call and not queues.workers_for(queue, is_celery_call=True):
        yield Obstacle.NO_WORKER_FOR_CALLS


def of_schedule(job: Job) -> Iterator[Obstacle]:
    if not job.is_active:
        yield Obstacle.INACTIVE
    suspension = recurrence.suspension() if job.next_run_at or links.followed(job.schedule) else None
    if suspension and job.pk not in (suspension.exempt_jobs or ()):
        yield Obstacle.SUSPENDED
    if job.next_run_at and not Beat.objects.alive().exists():
        yield _no_beat()


def of_step(task: WorkerTask | FutureTask | None, user: access.User) -> list[str]:
    return of_task(task, names_others=access.is_operator(user))


def of_task(task: WorkerTask | FutureTask | None, *, names_others: bool = True) -> list[str]:
    """A tenant's member must learn nothing of the other tasks that are in its own one's way."""
    if task is None:
        return []
    if (state := states.of_task(task)) in (TaskState.RUNNING, TaskState.CANCELLING):
        return [SILENT_WORKER] if states.has_silent_worker(task) else []
    in_queue = of_queue(task.queue, is_celery_call=task.external_id is not None)
    obstacles = [obstacle.format(queue=task.queue) for obstacle in in_queue]
    if task.type in overrides.paused_types():
        obstacles.append(f"The type “{task.type}” is paused.")
    if isinstance(task, WorkerTask) and state == TaskState.HELD:
        obstacles.append(limits.why_held(task) if names_others else "It is held by a limit.")
    elif isinstance(task, WorkerTask) and not obstacles and clock.now() - task.due_time > PROMPTLY:
        obstacles.append(_why_waiting(task, names_others))
    if obstacles and (seconds := isinstance(task.options, dict) and task.options.get("expires")):
        obstacles.append(
            f"It expires unless it starts within {format_duration(timedelta(seconds=seconds))} of being due."
        )
    if task.unknown_since:
        obstacles.append(
            f"A worker did not know the type “{task.type}”, or these arguments. It may be running older code."
        )
    return obstacles


def _why_waiting(task: WorkerTask, names_others: bool) -> str:
    workers = queues.workers_for(task.queue, is_celery_call=task.external_id is not None)
    if (head := health.next_in_line([task.queue]).get(task.queue)) and not head.takers(workers):
        which = f"task {head.id}" if names_others else "another task"
        return f"It waits behind {which}, a Celery call that no worker takes from the queue “{task.queue}”."
    if not names_others:
        return "It waits for a free slot."
    running = amounts.capped(WorkerTask.objects.filter(RUNNING, worker__in=[each.pk for each in workers]))
    busy = f"are running {running} task{pluralize(running.number)}" if running.number else "take none"
    return f"It waits for a free slot. The workers of the queue “{task.queue}” {busy}."


def of_job(job: Job, user: access.User) -> Iterator[str]:
    yield from of_schedule(job)
    if job.is_active and (warning := unknown_holidays.warning_for(job, clock.now())):
        yield warning
    followed = links.followed(job.schedule)
    active = Job.objects.filter(tenant=job.tenant_id, name__in=followed, is_active=True)
    for name in sorted({*followed} - {*active.values_list("name", flat=True)}):
        yield f"The job “{name}”, which this one follows, is inactive or gone."
    for _, verb, name in references.switches_of_no_job(job):
        yield f"A step {verb} the job “{name}”, which does not exist."
    for task_type in wording.step_types(job.steps):
        if registry.lookup(task_type) is None:
            yield f"There is no task type “{task_type}” here. It may have been renamed or removed."
    if job.is_active and job.next_run_at is None and states.of_jobs([job])[job.pk] == "expired":
        yield "Its schedule has no time left, so it runs only by hand."
    if job.next_run_at and clock.now() - job.next_run_at > PROMPTLY and Beat.objects.alive().exists():
        yield "Its slot has come, and beat has not fired it yet. Beat is behind, or the job is being edited."
    if job.runs.waiting().exists():
        yield "A run waits for an earlier one to end."
    if oldest := job.runs.unfinished().filter(status="running").order_by("id").first():
        yield from of_step(task_rows.live_step(JOB, oldest.pk), user)
