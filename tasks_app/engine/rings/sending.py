"""Sending a ring after the commit, on the connection that has committed, with no thread of its own."""

import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import filterfalse, islice

from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app.core.django_internals import is_in_test_case, latest_commit_callbacks
from tasks_app.engine.database import db
from tasks_app.engine.rings import notify, pipes
from tasks_app.engine.rings.throttle import Throttle

# How far back to look for an equal ring. A transaction may have any number of the project's own callbacks.
RECENT_CALLBACKS = 16

logger = logging.getLogger("belfry")

_throttle = Throttle()


def lines(words: Iterable[str], longest: int) -> list[str]:
    """Join words into as few lines as fit. Each word ends in a space, so that lines can run together."""
    joined: list[str] = []
    for word in words:
        if joined and len(joined[-1]) + len(word) < longest:
            joined[-1] += f"{word} "
        else:
            joined.append(f"{word} ")
    return joined


@dataclass(frozen=True, slots=True)
class Ring:
    connection: BaseDatabaseWrapper
    channel: str
    names: tuple[str, ...]
    unless: Callable[[str], bool] | None = None

    def __call__(self) -> None:
        """Never raise: the work is committed, and polling will find it."""
        names = filterfalse(self.unless, self.names) if self.unless else self.names
        if not (to_send := _throttle.words(self.channel, names, _throttle.sending_seconds)):
            return
        began = time.monotonic()
        try:
            if self.connection.vendor == "postgresql":
                db.script_on(
                    self.connection, notify.statements(self.channel, lines(to_send, notify.MAX_LINE)), {}
                )
            else:
                pipes.send(self.channel, lines(to_send, pipes.MAX_LINE))
        except (Error, OSError) as error:
            logger.debug("A ring was lost: %s", error)
        _throttle.note_sending(time.monotonic() - began)


def ring(channel: str, names: Iterable[str], *, unless: Callable[[str], bool] | None = None) -> None:
    """Ring as soon as the caller's transaction is committed, for the names that `unless` then lets pass.

    A NOTIFY inside the transaction would need no round trip of its own. But PostgreSQL commits transactions
    that notify one at a time, so all callers would queue for one lock while each waits for the disk.
    """
    connection = connections[DEFAULT_DB_ALIAS]
    pending = Ring(connection, channel, tuple(names), unless)
    if not connection.in_atomic_block:
        pending()
    elif is_in_test_case(connection):
        pass  # It never commits, and the project's test may count its callbacks.
    elif pending not in islice(latest_commit_callbacks(connection), RECENT_CALLBACKS):
        # The engine's connections put off their callbacks until they are back in the pool, where another
        # thread may take them. A ring needs the connection, so it goes to Django's own method.
        type(connection).on_commit(connection, pending)


def statements(channel: str, names: Iterable[str]) -> list[str] | None:
    """Return SQL that rings, to follow a COMMIT in the same round trip, or None if rings are not SQL."""
    if connections[DEFAULT_DB_ALIAS].vendor != "postgresql":
        return None
    return notify.statements(channel, lines(_throttle.words(channel, names), notify.MAX_LINE))
