"""Telling the workers that a queue has work.

A ring is a broadcast with the names of queues. The broker keeps none, so rings cannot pile up, and a lost
or doubled one is harmless: upkeep rings again for work that nobody has taken.
"""

from dataclasses import dataclass

from celery import Celery
from django.db import DEFAULT_DB_ALIAS, connection, connections, transaction
from kombu import Exchange, Producer

from tasks_app.core.django_internals import commit_callbacks
from tasks_app.engine.publisher import publisher

# Web processes of the release before ring on this name during an upgrade.
EXCHANGE = Exchange("belfry.doorbell", type="fanout", durable=False, delivery_mode=1)


@dataclass(frozen=True, slots=True)
class Ring:
    queue: str | tuple[str, ...]

    def __call__(self) -> None:
        publisher.send(self, self._publish)

    def _publish(self, app: Celery, producer: Producer) -> None:
        producer.publish(self.queue, exchange=EXCHANGE, declare=[EXCHANGE], serializer="json")


def ring(queue: str | tuple[str, ...]) -> None:
    """Ring as soon as the caller's transaction, if it has one, is committed."""
    if connection.in_atomic_block:
        transaction.on_commit(Ring(queue))
    else:
        Ring(queue)()


def note_later_task() -> None:
    """A task for later needs no ring, but `awaits_commit` has to know of it."""
    if connection.in_atomic_block:
        transaction.on_commit(_silence)


def _silence() -> None:
    pass


def awaits_commit() -> bool:
    """Whether the caller's open transaction has enqueued tasks, which no worker can see yet."""
    callbacks = commit_callbacks(connections[DEFAULT_DB_ALIAS])
    return any(isinstance(callback, Ring) or callback is _silence for callback in callbacks)
