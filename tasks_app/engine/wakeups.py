"""Telling the workers that a queue has work, with `rings` that name it."""

from collections.abc import Callable
from functools import partial

from celery import Celery
from django.db import DEFAULT_DB_ALIAS, connections
from kombu import Exchange, Producer

from tasks_app.core.django_internals import commit_callbacks, is_in_test_case
from tasks_app.engine import rings
from tasks_app.engine.publisher import publisher

CHANNEL = "belfry_work"
EXCHANGE = Exchange("belfry.doorbell", type="fanout", durable=False, delivery_mode=1)

# Quicker ways to reach a free process of this very worker. One that returns True has taken care of the queue.
nearby: list[Callable[[str], bool]] = []


def ring(queue: str | tuple[str, ...]) -> None:
    """Ring as soon as the caller's transaction, if it has one, is committed."""
    rings.ring(CHANNEL, (queue,) if isinstance(queue, str) else queue, unless=_is_taken_nearby)
    _ring_on_broker(queue)


def broadcast(queue: str | tuple[str, ...]) -> None:
    """Like `ring`, for all workers whatever is `nearby`."""
    rings.ring(CHANNEL, (queue,) if isinstance(queue, str) else queue)


def _is_taken_nearby(queue: str) -> bool:
    return any(offer(queue) for offer in nearby)


def _ring_on_broker(queue: str | tuple[str, ...]) -> None:
    """The worker's dispatcher listens there."""
    connection, send = connections[DEFAULT_DB_ALIAS], partial(publisher.send, queue, partial(_publish, queue))
    if not connection.in_atomic_block:
        send()
    elif not is_in_test_case(connection):
        connection.on_commit(send)


def _publish(queue: str | tuple[str, ...], app: Celery, producer: Producer) -> None:
    producer.publish(queue, exchange=EXCHANGE, declare=[EXCHANGE], serializer="json")


def ring_statements(queue: str) -> list[str] | None:
    """Return SQL that rings, to follow a COMMIT in the same round trip, or None if rings are not SQL."""
    return rings.statements(CHANNEL, (queue,))


def listen() -> rings.Listener:
    return rings.Listener(CHANNEL)


def note_later_task() -> None:
    """A task for later needs no ring, but `awaits_commit` has to know of it."""
    rings.ring(CHANNEL, ())


def awaits_commit() -> bool:
    """Whether the caller's open transaction has enqueued tasks, which no worker can see yet."""
    connection = connections[DEFAULT_DB_ALIAS]
    return is_in_test_case(connection) or any(
        isinstance(callback, rings.Ring) and callback.channel == CHANNEL
        for callback in commit_callbacks(connection)
    )
