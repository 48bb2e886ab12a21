"""How much waits, runs and fails. Counts for pages stop at a cap; those for metrics are exact."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from django.db import connection
from django.db.models import Case, Count, Expression, QuerySet, Value, When

from tasks_app.core.options import DEFAULT_QUEUE
from tasks_app.engine import queues
from tasks_app.engine.database import chunked, db
from tasks_app.models import FutureTask, Job, Queue, TaskRun, WorkerTask
from tasks_app.models.tasks import PARKED, RUNNING
from tasks_app.operations import amounts
from tasks_app.operations.amounts import Amount
from tasks_app.operations.monitoring import health
from tasks_app.operations.states import DUE_TASKS, FAILED, JOBS, TaskState


def tasks_by_queue() -> list[tuple[str, str, int]]:
    """The queue, the state and the number of the tasks that are not over. Retries count as scheduled."""
    state = Case(*(When(each.rows, then=Value(str(name))) for name, each in DUE_TASKS.items()))
    found: Counter[tuple[str, str]] = Counter()
    for model, its_state in (WorkerTask, state), (FutureTask, Value(TaskState.SCHEDULED.value)):
        for queue, name, number in chunked.scan(model, partial(_count_by_queue, state=its_state)):
            found[queue, name] += number
    return [(queue, name, number) for (queue, name), number in found.items()]


def _count_by_queue(tasks: QuerySet[Any], state: Expression) -> Iterable[tuple[str, str, int]]:
    return [*tasks.annotate(state=state).values_list("queue", "state").annotate(number=Count("*"))]


def tasks_by_worker() -> Counter[str | None]:
    return Counter(dict(WorkerTask.objects.filter(RUNNING).values_list("worker").annotate(Count("id"))))


def jobs(state: str) -> int:
    return Job.objects.filter(JOBS[state].rows).count()


@dataclass
class QueueState:
    name: str
    paused: bool
    workers: int  # Those that would take its next task.
    waiting: Amount
    oldest: datetime | None
    held: Amount
    running: Amount
    failed: Amount


def queue_states(failed_since: datetime) -> list[QueueState]:
    workers = queues.claiming_workers()
    paused = set(Queue.objects.filter(paused=True).values_list("name", flat=True))
    running = _by_queue(WorkerTask.objects.filter(RUNNING))
    held = _by_queue(WorkerTask.objects.filter(PARKED))
    failed = _by_queue(TaskRun.objects.filter(FAILED, finished_at__gte=failed_since).order_by("-finished_at"))
    ready = _ready({*queues.with_ready_tasks(), *paused})
    heads = health.next_in_line(ready)
    named = {name for worker in workers for name in worker.queues}
    return [
        QueueState(
            name,
            name in paused,
            len(heads[name].takers(workers)) if name in heads else sum(each.serves(name) for each in workers),
            *ready.get(name, (Amount(0), None)),
            *(
                Amount(counts[name], counts.total() == amounts.COUNT_CAP)
                for counts in (held, running, failed)
            ),
        )
        for name in sorted({DEFAULT_QUEUE, *ready, *named, *running, *held, *failed})
    ]


def _by_queue(rows: QuerySet[WorkerTask] | QuerySet[TaskRun]) -> Counter[str]:
    """The ORM cannot group a slice."""
    head, parameters = rows.values("queue")[: amounts.COUNT_CAP].query.sql_with_params()
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT queue, count(*) FROM ({head}) AS head GROUP BY queue", parameters)
        return Counter(dict(cursor.fetchall()))


def _ready(names: set[str]) -> dict[str, tuple[Amount, datetime | None]]:
    """How many tasks wait in each of these queues, and since when."""
    head = f"{health.READY_IN_QUEUE} LIMIT {amounts.COUNT_CAP}"
    rows = health.ask_of_queues(
        names,
        f"""(SELECT count(*) FROM (SELECT 1 {head}) AS head),
            (SELECT min(due_time) FROM (SELECT due_time {head}) AS head)""",
    )
    return {
        name: (Amount.up_to_cap(count), oldest and db.to_datetime(oldest)) for name, count, oldest in rows
    }
