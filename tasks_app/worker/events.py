"""Celery events that show each task in Flower under its own type and id."""

import time
from functools import partial

import msgspec
from celery import Celery
from celery.events.event import get_exchange
from kombu import Producer

from tasks_app.core import encryption
from tasks_app.core.masking import inputs_json, masked_text, preview, shown_json
from tasks_app.core.notation import FLOWER_ID_PREFIX
from tasks_app.engine import hooks
from tasks_app.engine.publisher import publisher
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import RunStatus

SHOWN_OUTPUT = 1024
# Flower reads more slowly than large batches end. With two events for each task, it loses some.
MOST_COUNTED = 250

_KINDS = {
    RunStatus.SUCCEEDED: "task-succeeded",
    RunStatus.CANCELLED: "task-revoked",
}


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    """The fields of Celery's own task events."""

    type: str
    uuid: str
    hostname: str | None
    timestamp: float
    name: str
    args: str
    kwargs: str
    retries: int
    received: float | None = None
    started: float | None = None
    runtime: float | None = None
    result: str | None = None
    exception: str | None = None
    traceback: str | None = None


_hostname: str | None = None
_announced: set[int] = set()


def set_hostname(hostname: str | None) -> None:
    """Send this process's events under a worker's name or, while no monitor listens, not at all."""
    global _hostname
    _hostname = hostname
    _announced.clear()


def started(tasks: list[ClaimedTask]) -> None:
    """Announce tasks that may take a while. For a quick one, the event of its end says it all."""
    if _hostname and (new := [task for task in tasks if task.id not in _announced]):
        _announced.update(task.id for task in new)
        _send([_event(kind, task, time.time()) for task in new for kind in ("task-received", "task-started")])


def announce(ended: list[Outcome]) -> None:
    if _hostname and ended:
        now = time.time()
        # Flower counts a task as processed when it hears that it was received.
        taken = [each.task for each in ended if not _is_passed_on_unstarted(each)]
        counted = [task for task in taken if len(ended) <= MOST_COUNTED or task.external_id]
        unannounced = [task for task in counted if task.id not in _announced]
        _send(
            [
                *(_event("task-received", task, now) for task in unannounced),
                *(_last_event(each, now) for each in ended),
            ]
        )


hooks.after_settling.append(announce)


def _is_passed_on_unstarted(outcome: Outcome) -> bool:
    """Such a call is received and started by the worker that takes it from the broker, if one ever does."""
    return outcome.status is RunStatus.FORWARDED and not outcome.started


def _kind(outcome: Outcome) -> str:
    if outcome.status is RunStatus.FORWARDED:
        if not outcome.task.external_id:  # It only had to send a call, and has done its work.
            return "task-succeeded"
        # A Celery call goes on under its id. Once Flower has heard that it started, it ignores "task-sent".
        return "task-sent" if _is_passed_on_unstarted(outcome) else "task-retried"
    return _KINDS.get(outcome.status) or ("task-retried" if outcome.next_attempt else "task-failed")


def _last_event(outcome: Outcome, now: float) -> Event:
    task = outcome.task
    event = _event(_kind(outcome), task, now)
    if task.id in _announced:
        _announced.discard(task.id)
    elif event.type != "task-sent":
        event.received = event.started = now - (outcome.duration or 0)
    arguments = inputs_json(task.type, task.data, task.stored_headers)
    output = masked_text(task.output, arguments)[-SHOWN_OUTPUT:] if task.output else None
    if event.type == "task-succeeded":
        event.result = preview(outcome.result, stored_arguments=arguments) if outcome.result else output
        event.runtime = outcome.duration
    elif event.type != "task-revoked":
        event.exception, event.traceback = outcome.error, output or encryption.shown(outcome.traceback)
    return event


def _event(kind: str, task: ClaimedTask, now: float) -> Event:
    arguments = preview(shown_json(task.type, task.data, task.stored_headers))
    return Event(
        kind,
        task.external_id or f"{FLOWER_ID_PREFIX}{task.id}",
        _hostname,
        now,
        task.type,
        "()",
        arguments,
        task.attempt - 1,
    )


def _send(events: list[Event]) -> None:
    publisher.send(partial(_publish, events))


def _publish(events: list[Event], app: Celery, producer: Producer) -> None:
    exchange = get_exchange(producer.connection, name=app.conf.event_exchange)
    producer.publish(
        msgspec.json.encode(events),
        exchange=exchange,
        routing_key="task.multi",
        declare=[exchange],
        content_type="application/json",
        content_encoding="utf-8",
        delivery_mode=1,
    )
