"""Stored calls in the form in which `inspect` lists a worker's requests."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from django.db.models import Q

from tasks_app.celery.messages import Message, tagged
from tasks_app.celery.routes import app
from tasks_app.celery.running.worker_settings import this_worker
from tasks_app.celery.serialized import JSON
from tasks_app.celery.tasks import is_celery_task
from tasks_app.core import codec, masking
from tasks_app.engine.database import db
from tasks_app.models import FutureTask, Worker, WorkerTask
from tasks_app.models.tasks import READY

MOST_LISTED = 1000
TIMER_PRIORITY = 6  # What Celery lists for every call with an ETA.


class Start(NamedTuple):
    pid: int
    time: float


Started = Mapping[int, Start]  # The tasks that are running on this worker, by their ids.


def active(started: Started, *, safe: bool) -> list[codec.Object]:
    rows = WorkerTask.objects.filter(id__in=db.id_list([*started])).order_by("id")
    return [_info(row, started[row.pk], safe=safe) for row in rows if is_celery_task(row.type)]


def waiting(worker: Worker) -> list[codec.Object]:
    """No worker holds calls in reserve. The next ones of a queue are listed as those of one worker."""
    heads = (
        WorkerTask.objects.filter(READY, queue=queue).order_by("-priority", "id")
        for queue in _speaks_for(worker)
    )
    return [_info(row) for head in heads for row in head[:MOST_LISTED] if is_celery_task(row.type)]


def scheduled(worker: Worker) -> list[codec.Object]:
    rows = FutureTask.objects.filter(queue__in=_speaks_for(worker), type__in=[*app.tasks])
    return [
        {"eta": row.execution_time.isoformat(), "priority": TIMER_PRIORITY, "request": _info(row)}
        for row in rows.order_by("execution_time")[:MOST_LISTED]
    ]


def find(worker: Worker, started: Started, ids: Iterable[str]) -> dict[str, tuple[str, codec.Object]]:
    wanted, queues = [*map(str, ids)], _speaks_for(worker)
    later = FutureTask.objects.filter(external_id__in=wanted, queue__in=queues)
    found = {str(row.external_id): ("scheduled", _info(row)) for row in later}
    for row in WorkerTask.objects.filter(
        Q(worker=None, queue__in=queues) | Q(worker=worker.pk), external_id__in=wanted
    ):
        start = started.get(row.pk)
        found[str(row.external_id)] = "active" if start else "reserved", _info(row, start)
    return found


def _speaks_for(worker: Worker) -> list[str]:
    """The queues of which it is the first worker, so that no call is listed twice."""
    earlier = list(Worker.objects.alive().filter(pk__lt=worker.pk))
    return [
        queue
        for queue in worker.celery_queues or ()
        if worker.serves(queue) and not any(other.takes_celery_calls(queue) for other in earlier)
    ]


def _masked(task_type: str, args: list[Any], kwargs: codec.Object, arguments: str) -> tuple[Any, Any]:
    """Flower shows the reply on the worker's page."""
    call = tagged({"args": args, "kwargs": kwargs})
    call["args"] = masking.masked_by_position(task_type, call["args"])
    call["kwargs"] = masking.masked(masking.named(task_type, call["kwargs"]))
    shown = codec.untagged(masking.masked_value(call, arguments))
    return shown["args"], shown["kwargs"]


def _info(row: WorkerTask | FutureTask, start: Start | None = None, *, safe: bool = False) -> codec.Object:
    message = Message.of_row(row)
    with suppress(Exception):  # A call that cannot be read is listed all the same.
        message.decode(app, with_canvas=False)
    headers = message.headers
    is_plain = message.payload and not (safe or row.is_encrypted) and message.content_type == JSON
    arguments = masking.arguments_json(row.type, row.data)
    if is_plain and masking.SHOWN_HEADER not in (row.headers or {}):
        args, kwargs = _masked(row.type, message.payload[0], message.payload[1], arguments)
    else:
        args, kwargs = (
            masking.masked_text(str(headers[key]), arguments) for key in ("argsrepr", "kwargsrepr")
        )
    return {
        "id": headers["id"],
        "name": headers["shadow"] or row.type,
        "args": args,
        "kwargs": kwargs,
        "type": row.type,
        "hostname": this_worker.hostname,
        "time_start": start and start.time,
        "acknowledged": bool(start),
        "delivery_info": message.delivery_info,
        "worker_pid": start and start.pid,
    }
