"""Whether Belfry is doing its work. It is judged by progress, since a process can be up and do nothing."""

from collections.abc import Callable, Collection, Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db import Error as DatabaseError
from django.db.models import QuerySet

from tasks_app import conf, notifications
from tasks_app.celery.periodic import schedulers
from tasks_app.core.notation import first_line
from tasks_app.engine import queues
from tasks_app.engine.database import db, privileges, vacuum
from tasks_app.engine.database.dialects import READY_ORDER, TASKS
from tasks_app.models import Beat, FutureTask, Job, RecurrentTask, TaskRun, Worker, WorkerTask
from tasks_app.models.jobs import JOB
from tasks_app.models.tasks import RUNNING
from tasks_app.operations.monitoring import broker_health

NO_WORKER = "No worker is running"
MOST_NAMED = 5
MOST_COUNTED = 1000
RUNS_SEARCHED = 50_000
READY_IN_QUEUE = (
    f"FROM {TASKS} WHERE lock_token IS NULL AND NOT parked AND queue = asked.name ORDER BY {READY_ORDER}"
)


class NextTask(NamedTuple):
    """It decides who serves its queue, since a worker that leaves a Celery call does not look behind it."""

    id: int
    queue: str
    due: datetime
    is_celery_call: bool

    def takers(self, workers: list[Worker]) -> list[Worker]:
        return [each for each in workers if each.would_take(self.queue, is_celery_call=self.is_celery_call)]


def check() -> list[str]:
    """Return the problems, one line each. They name the jobs and queues of every tenant."""
    return database_problems() + broker_health.problems()


def database_problems() -> list[str]:
    """All that the database can tell, which is everything but the state of the broker."""
    try:
        if lacks := privileges.missing():
            return lacks
        now = db.now()
        return [problem for examine in _EXAMINATIONS for problem in examine(now)]
    except DatabaseError as error:
        return [f"The database cannot be used: {first_line(error)}"]


def warnings() -> list[str]:
    """What an operator should know, though it stops no work and so does not fail the check."""
    try:
        return vacuum.obstacles()
    except DatabaseError:
        return []  # That is among the problems.


def next_in_line(names: Collection[str] | None = None) -> dict[str, NextTask]:
    """The task that is next in each of these queues, or in each that has work and is not paused."""
    columns = (f"(SELECT {column} {READY_IN_QUEUE} LIMIT 1)" for column in ("id", "due_time", "external_id"))
    rows = ask_of_queues(queues.with_ready_tasks() if names is None else names, ", ".join(columns))
    return {
        queue: NextTask(task_id, queue, db.to_datetime(due), external_id is not None)
        for queue, task_id, due, external_id in rows
        if due
    }


def unserved_queues() -> set[str]:
    """Those that have work and are not paused, and whose next task no worker would take."""
    heads = next_in_line()
    workers = queues.claiming_workers() if heads else []
    return {queue for queue, head in heads.items() if not head.takers(workers)}


def ask_of_queues(names: Collection[str], columns: str) -> list[db.Row]:
    """One row for each queue, in one statement: its name, and these subqueries of `READY_IN_QUEUE`."""
    if not names:
        return []
    parameters = {f"queue{number}": name for number, name in enumerate(names)}
    values = ", ".join(f"(%({parameter})s)" for parameter in parameters)
    return db.query(f"WITH asked(name) AS (VALUES {values}) SELECT name, {columns} FROM asked", **parameters)


def overdue_schedules(now: datetime) -> Iterator[str]:
    deadline = now - timedelta(seconds=conf.MAX_SCHEDULE_DELAY.value)
    overdue = RecurrentTask.objects.filter(next_execution_time__lt=deadline, owner_kind__isnull=False)
    earliest = list(overdue.order_by("next_execution_time")[:MOST_NAMED])
    if not earliest:
        return
    # The bookmark of a tenant's job goes by the job's UUID.
    jobs = Job.objects.filter(id__in=[each.owner_id for each in earliest if each.owner_kind == JOB])
    job_names = {
        (JOB, job.pk): str(job) for job in jobs.select_related("tenant").only("name", "tenant__name")
    }
    names = [repr(job_names.get((each.owner_kind or "", each.owner_id or 0), each.name)) for each in earliest]
    cause = "Beat is not keeping up." if Beat.objects.alive().exists() else "No beat is running."
    if not (schedulers.project_has_ours() or Beat.objects.alive().exists()):
        cause = f"No beat of Belfry's is running. {schedulers.advice()}"
    delay = _since(earliest[0].next_execution_time or deadline, now)
    yield f"Schedules overdue by up to {delay} ({_count(overdue)}): {', '.join(names)}. {cause}"


def _stalled_queues(now: datetime) -> Iterator[str]:
    deadline = now - timedelta(seconds=conf.MAX_QUEUE_WAIT.value)
    late = {queue: head for queue, head in next_in_line().items() if head.due < deadline}
    for queue in sorted(_unmoved({*late}, since=deadline)):
        waited = _since(late[queue].due, now)
        yield f"Queue {queue!r} is not moving: its next task has waited {waited}. {_why_stalled(late[queue])}"


def _why_stalled(head: NextTask) -> str:
    if queues.workers_for(head.queue, is_celery_call=head.is_celery_call):
        return "Its workers are busy or stuck."
    if queues.is_served(head.queue):
        return "That is a Celery call, and no worker takes those from this queue. Name the queue in -Q."
    return "No worker serves it."


def why_no_worker() -> str | None:
    """The start of a sentence, unless some worker takes tasks."""
    if queues.claiming_workers():
        return None
    return "Every worker is stopping" if Worker.objects.alive().exists() else NO_WORKER


def _unmoved(names: set[str], since: datetime) -> set[str]:
    """A long queue is healthy for as long as workers take from it."""
    taken = WorkerTask.objects.filter(RUNNING, queue__in=names, lock_time__gte=since)
    if not (names := names - {*taken.values_list("queue", flat=True).distinct()}):
        return names
    recent = TaskRun.objects.filter(finished_at__gte=since)
    newest_first = recent.order_by("-finished_at").values_list("finished_at", flat=True)
    horizon = newest_first[RUNS_SEARCHED:].first() or since
    ended = recent.filter(finished_at__gte=horizon, queue__in=names, worker__isnull=False)
    return names - {*ended.values_list("queue", flat=True).distinct()}


def _late_future_tasks(now: datetime) -> Iterator[str]:
    late = FutureTask.objects.filter(execution_time__lt=now - timedelta(seconds=conf.MAX_QUEUE_WAIT.value))
    if earliest := late.order_by("execution_time").values_list("execution_time", flat=True).first():
        cause = why_no_worker() or "Workers are not keeping up"
        yield f"Deferred tasks overdue by up to {_since(earliest, now)} ({_count(late)}). {cause}."


def _abandoned_tasks(now: datetime) -> Iterator[str]:
    deadline = now - timedelta(seconds=conf.LOCK_TIMEOUT.value + conf.MAX_QUEUE_WAIT.value)
    held = WorkerTask.objects.filter(RUNNING, lock_time__lt=deadline, worker__isnull=False)
    abandoned = held.exclude(worker__in=Worker.objects.filter(last_seen__gte=deadline).values("id"))
    if abandoned.exists():
        yield f"Tasks held by workers that have gone silent ({_count(abandoned)}). None has taken them over."


def _unsent_mail(now: datetime) -> Iterator[str]:
    return notifications.problems(timedelta(seconds=conf.MAX_QUEUE_WAIT.value), now)


_EXAMINATIONS: tuple[Callable[[datetime], Iterator[str]], ...] = (
    overdue_schedules,
    _stalled_queues,
    _late_future_tasks,
    _abandoned_tasks,
    _unsent_mail,
)


def _count(rows: QuerySet[RecurrentTask] | QuerySet[FutureTask] | QuerySet[WorkerTask]) -> str:
    count = rows.values("id")[: MOST_COUNTED + 1].count()
    return f"more than {MOST_COUNTED:,}" if count > MOST_COUNTED else f"{count} in all"


def _since(moment: datetime, now: datetime) -> timedelta:
    return timedelta(seconds=round((now - moment).total_seconds()))
