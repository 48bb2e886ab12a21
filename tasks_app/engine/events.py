"""Celery events that show each task in Flower under its own type and id."""

import time
from functools import partial
from typing import Any

import msgspec
from celery import Celery
from celery.events.event import get_exchange
from kombu import Producer

from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.courier import courier
from tasks_app.engine.outcomes import Outcome
from tasks_app.masking import masked_text, preview
from tasks_app.models import RunStatus

Event = dict[str, Any]
SHOWN_OUTPUT = 1024

_hostname: str | None = None
_announced: set[int] = set()


def speak_as(hostname: str | None) -> None:
    """Send this process's events under a worker's name or, while no monitor listens, not at all."""
    global _hostname
    _hostname = hostname
    _announced.clear()


def started(task: ClaimedTask) -> None:
    """Announce a task that may take a while. For a quick one, the event of its end says it all."""
    if _hostname:
        _announced.add(task.id)
        received = {**_description(task, time.time()), "type": "task-received"}
        _send([received, {**received, "type": "task-started"}])


def ended(endings: list[Outcome]) -> None:
    if not _hostname or not endings:
        return
    now = time.time()
    batch = []
    for ending in endings:
        task = ending.task
        event = _description(task, now)
        if task.id in _announced:
            _announced.discard(task.id)
        else:
            event["received"] = event["started"] = now - (ending.duration or 0)
        output = masked_text(task.output, task.data)[-SHOWN_OUTPUT:] if task.output else ""
        if ending.status is RunStatus.SUCCEEDED:
            event["type"] = "task-succeeded"
            event["result"] = preview(ending.result) if ending.result else output or None
            event["runtime"] = ending.duration
        elif ending.status is RunStatus.CANCELLED:
            event["type"] = "task-revoked"
        else:
            event["type"] = "task-retried" if ending.sequel else "task-failed"
            event["exception"] = ending.error
            event["traceback"] = output or ending.traceback
        batch.append(event)
    _send(batch)


def _description(task: ClaimedTask, timestamp: float) -> Event:
    return {
        "uuid": str(task.id),
        "hostname": _hostname,
        "timestamp": timestamp,
        "name": task.type,
        "args": "()",
        "kwargs": preview(task.data),
        "retries": task.attempt - 1,
    }


def _send(batch: list[Event]) -> None:
    courier.send(object(), partial(_publish, batch))


def _publish(batch: list[Event], app: Celery, producer: Producer) -> None:
    exchange = get_exchange(producer.connection, name=app.conf.event_exchange)
    producer.publish(
        msgspec.json.encode(batch),
        exchange=exchange,
        routing_key="task.multi",
        declare=[exchange],
        content_type="application/json",
        content_encoding="utf-8",
        delivery_mode=1,
    )
