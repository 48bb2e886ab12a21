"""Hearing the rings of one channel."""

import logging
import math
import select
import time
from collections.abc import Callable

from django.db import DEFAULT_DB_ALIAS, Error, connections

from tasks_app.engine.database.connection import new_connection
from tasks_app.engine.rings import notify, pipes, throttle

RECONNECT_SECONDS = 1.0

logger = logging.getLogger("belfry")


class Listener:
    """For one thread of the process that made it. It never raises, and connects again by itself.

    While `hears` is false, as behind PgBouncer or during an outage, its user has to poll quickly.
    Keep reading it: PostgreSQL stores every notification until the slowest listener has taken it.
    """

    def __init__(self, channel: str, wants: Callable[[str], bool] = lambda name: True) -> None:
        """It reports only the names that its user `wants`, so that the bursts of others do not wake it."""
        self._wants = wants
        is_sqlite = connections[DEFAULT_DB_ALIAS].vendor == "sqlite"
        self._line = pipes.Pipe(channel) if is_sqlite else notify.Session(new_connection(), channel)
        self.hears = False
        self._next_try = 0.0
        self._repeats: dict[str, float] = {}  # Until when to report each name of a burst again and again.
        self._next_repeat = 0.0

    def open(self) -> None:
        """Begin to listen. Look for work after this, since earlier rings are not heard."""
        if self.hears or time.monotonic() < self._next_try:
            return
        try:
            self.hears = self._line.open()
        except (Error, OSError) as error:
            self._lose(error)
            return
        if not self.hears:
            logger.info("Rings cannot reach this process, as behind a connection pooler. It polls instead.")
            self._line.close()
            self._next_try = math.inf

    def close(self) -> None:
        self.hears = False
        self._line.close()

    def _seconds_until_due(self) -> float:
        """When `read` will have something to do even if no ring arrives."""
        due = self._next_repeat if self._repeats else math.inf
        return min(due, math.inf if self.hears else self._next_try) - time.monotonic()

    def read(self) -> set[str]:
        """Return the names that were rung for since the last call, without waiting for any."""
        self.open()
        heard: list[str] = []
        if self.hears:
            try:
                heard = self._line.read()
            except (Error, OSError) as error:
                self._lose(error)
        now = time.monotonic()
        names: set[str] = set()
        if now >= self._next_repeat:
            names, self._next_repeat = {*self._repeats}, now + throttle.REPEAT_SECONDS
            self._repeats = {name: until for name, until in self._repeats.items() if until > now}
        for word in heard:
            if not self._wants(name := throttle.name_in(word)):
                continue
            names.add(name)
            if word.startswith(throttle.MORE_MAY_FOLLOW):
                self._repeats[name] = now + throttle.PERIOD_SECONDS
        return names

    def wait(self, timeout: float, *others: int) -> set[str]:
        """Like `read`, but wait for a ring.

        It returns early, with no names, if one of the other descriptors is readable or `hears` changes.
        """
        deadline = time.monotonic() + timeout
        self.open()
        could_hear, is_over = self.hears, False
        while not (names := self.read()) and not is_over and self.hears == could_hear:
            poll = select.poll()
            for descriptor in (*others, self._line.fileno()) if self.hears else others:
                poll.register(descriptor, select.POLLIN)
            ready = poll.poll(1000 * max(min(deadline - time.monotonic(), self._seconds_until_due()), 0))
            is_over = time.monotonic() >= deadline or any(descriptor in others for descriptor, _ in ready)
        return names

    def _lose(self, error: Exception) -> None:
        logger.debug("Cannot listen for rings: %s", error)
        self.close()
        self._next_try = time.monotonic() + RECONNECT_SECONDS
