"""Stored calls in the form in which `inspect` lists a worker's requests."""

from collections.abc import Iterable
from contextlib import suppress

from tasks_app.celery.attempts import this_worker
from tasks_app.celery.messages import Message
from tasks_app.celery.routes import app
from tasks_app.celery.tasks import CeleryTaskType
from tasks_app.core import codec, registry
from tasks_app.models import FutureTask, Worker, WorkerTask
from tasks_app.models.tasks import READY, RUNNING

MOST_LISTED = 1000
PID_DIGITS = 10**8  # The end of a lock key.


def active(worker: Worker, *, safe: bool) -> list[codec.Object]:
    rows = WorkerTask.objects.filter(RUNNING, worker=worker.pk).order_by("id")
    return [_info(row, safe=safe) for row in rows if _is_a_call(row)]


def waiting(worker: Worker) -> list[codec.Object]:
    """No worker holds calls in reserve. The next ones of a queue are listed as those of one worker."""
    heads = (
        WorkerTask.objects.filter(READY, queue=queue).order_by("-priority", "id")
        for queue in _speaks_for(worker)
    )
    return [_info(row) for head in heads for row in head[:MOST_LISTED] if _is_a_call(row)]


def scheduled(worker: Worker) -> list[codec.Object]:
    rows = FutureTask.objects.filter(queue__in=_speaks_for(worker)).order_by("execution_time")
    return [
        {"eta": row.execution_time.isoformat(), "priority": 6, "request": _info(row)}
        for row in rows[:MOST_LISTED]
        if _is_a_call(row)
    ]


def find(worker: Worker, ids: Iterable[str]) -> dict[str, tuple[str, codec.Object]]:
    wanted, queues = [*map(str, ids)], _speaks_for(worker)
    due = WorkerTask.objects.filter(external_id__in=wanted)
    by_state: dict[str, Iterable[WorkerTask | FutureTask]] = {
        "scheduled": FutureTask.objects.filter(external_id__in=wanted, queue__in=queues),
        "reserved": due.filter(worker=None, queue__in=queues),
        "active": due.filter(worker=worker.pk),
    }
    return {str(row.external_id): (state, _info(row)) for state, rows in by_state.items() for row in rows}


def _speaks_for(worker: Worker) -> list[str]:
    """The queues of which it is the first worker, so that no call is listed twice."""
    earlier = list(Worker.objects.alive().filter(pk__lt=worker.pk))
    return [
        queue
        for queue in worker.celery_queues or ()
        if worker.serves(queue) and not any(other.takes_celery_calls(queue) for other in earlier)
    ]


def _is_a_call(row: WorkerTask | FutureTask) -> bool:
    return isinstance(registry.lookup(row.type), CeleryTaskType)


def _info(row: WorkerTask | FutureTask, *, safe: bool = False) -> codec.Object:
    message = Message.of_row(row)
    headers = message.headers
    args, kwargs = headers["argsrepr"], headers["kwargsrepr"]
    with suppress(Exception):
        message.decode(app)
        if not safe and message.content_type == "application/json":
            args, kwargs, _ = message.payload
    started = isinstance(row, WorkerTask) and row.lock_time
    return {
        "id": headers["id"],
        "name": headers["shadow"] or row.type,
        "args": args,
        "kwargs": kwargs,
        "type": row.type,
        "hostname": this_worker.hostname,
        "time_start": started.timestamp() if started else None,
        "acknowledged": bool(started),
        "delivery_info": message.delivery_info,
        "worker_pid": row.lock_key % PID_DIGITS if isinstance(row, WorkerTask) and started else None,
    }
