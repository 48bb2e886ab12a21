"""Telling the workers that a queue has work, with `rings` that name it."""

from collections.abc import Callable, Collection

from django.db import DEFAULT_DB_ALIAS, connections

from tasks_app.core.django_internals import commit_callbacks, is_in_test_case
from tasks_app.engine.database.drivers import BestEffort
from tasks_app.engine.rings import sending
from tasks_app.engine.rings.listener import Listener

CHANNEL = "belfry_work"

# Quicker ways to reach a free process of this very worker. One that returns True has taken care of the queue.
local_listeners: list[Callable[[str], bool]] = []


def ring(queue: str | tuple[str, ...]) -> None:
    """Ring as soon as the caller's transaction, if it has one, is committed."""
    sending.ring(CHANNEL, (queue,) if isinstance(queue, str) else queue, unless=_is_taken_nearby)


def broadcast(queue: str | tuple[str, ...]) -> None:
    """Like `ring`, for all workers even if one of the `local_listeners` would take the queue."""
    sending.ring(CHANNEL, (queue,) if isinstance(queue, str) else queue)


def _is_taken_nearby(queue: str) -> bool:
    return any(offer(queue) for offer in local_listeners)


def ring_statements(queues: Collection[str]) -> tuple[BestEffort, ...] | None:
    """Return SQL that rings, for the end of a script that commits by itself. With None, `ring` afterwards.

    That saves a round trip. With the database 1 ms away, a task would take a sixth longer to start without.
    """
    if local_listeners or not connections[DEFAULT_DB_ALIAS].autocommit:
        return None
    if (statements := sending.statements(CHANNEL, queues)) is None:
        return None
    return (BestEffort(";".join(statements)),) if statements else ()


def listen(serves: Callable[[str], bool]) -> Listener:
    return Listener(CHANNEL, serves)


def note_later_task() -> None:
    """A task for later needs no ring, but `awaits_commit` has to know of it."""
    sending.ring(CHANNEL, ())


def awaits_commit() -> bool:
    """Whether the caller's open transaction has enqueued tasks, which no worker can see yet."""
    connection = connections[DEFAULT_DB_ALIAS]
    return is_in_test_case(connection) or any(
        isinstance(callback, sending.Ring) and callback.channel == CHANNEL
        for callback in commit_callbacks(connection)
    )
