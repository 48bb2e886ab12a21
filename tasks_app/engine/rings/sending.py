"""Sending a ring after the commit, on the connection that has committed, with no thread of its own."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import filterfalse, islice
from urllib.parse import quote, unquote

from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app.core.django_internals import is_in_test_case, latest_commit_callbacks
from tasks_app.engine.database import db
from tasks_app.engine.rings import notify, pipes

# A busy caller would spend as long on its rings as on its tasks. So in each period, the rings for one name
# may take only a twentieth of a process's time. The ring that reaches this budget is marked, which asks the
# listeners to report the name again and again for a period. The process then rings no more until its own
# period is over, and if it has stayed as busy, its next ring is marked at once.
PERIOD_SECONDS = 0.25
BUDGET_SECONDS = PERIOD_SECONDS / 20
REPEAT_SECONDS = 0.004
MORE_MAY_FOLLOW = "+"
# Even a ring with no round trip of its own has a cost. And a few slow ones must not make workers poll.
LEAST_COST, MOST_COST = 0.0001, BUDGET_SECONDS / 5

Subject = tuple[str, str]  # A channel and a name.


@dataclass
class _Period:
    end: float = 0
    busy_before: set[Subject] = field(default_factory=set)
    # What the rings would have cost if all of them had been sent.
    costs: defaultdict[Subject, float] = field(default_factory=lambda: defaultdict(float))
    marked: set[Subject] = field(default_factory=set)

    def following(self, now: float) -> "_Period":
        costs = self.costs.copy() if now < self.end + PERIOD_SECONDS else {}
        return _Period(now + PERIOD_SECONDS, {each for each, cost in costs.items() if cost > BUDGET_SECONDS})


class Throttle:
    """Threads may race here without a lock, which a fork could inherit. The worst result is an extra ring."""

    def __init__(self) -> None:
        self._period = _Period()
        self.sending_seconds = 0.0  # How long it has lately taken to send a ring by itself.

    def words(self, channel: str, names: Iterable[str], seconds_each: float = 0) -> list[str]:
        """Return what to send for these names, which leaves out those that listeners will report anyway."""
        now, period = time.monotonic(), self._period
        if now >= period.end:
            self._period = period = period.following(now)
        words = []
        for name in names:
            subject = channel, name
            period.costs[subject] += min(max(seconds_each, LEAST_COST), MOST_COST)
            if subject in period.marked:
                continue
            if is_busy := period.costs[subject] > BUDGET_SECONDS or subject in period.busy_before:
                period.marked.add(subject)
            words.append(MORE_MAY_FOLLOW * is_busy + quote(name, safe=""))
        return words

    def note_sending(self, seconds: float) -> None:
        self.sending_seconds = (self.sending_seconds + seconds) / 2


def name_in(word: str) -> str:
    return unquote(word.removeprefix(MORE_MAY_FOLLOW))


def lines(words: Iterable[str], longest: int) -> list[str]:
    """Join words into as few lines as fit. Each word ends in a space, so that lines can run together."""
    joined: list[str] = []
    for word in words:
        if joined and len(joined[-1]) + len(word) < longest:
            joined[-1] += f"{word} "
        else:
            joined.append(f"{word} ")
    return joined


# How far back to look for an equal ring. A transaction may have any number of the project's own callbacks.
RECENT_CALLBACKS = 16

logger = logging.getLogger("belfry")

_throttle = Throttle()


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
