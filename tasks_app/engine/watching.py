"""One thread and one connection that look at the database for all the coroutines that wait in a process.

It polls. So it needs no LISTEN, which PgBouncer and SQLite lack, it cannot miss what happens in an outage,
and workers do nothing for a task that somebody waits for.
"""

import asyncio
import logging
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

from tasks_app.core.halving import Halving
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.database.connection import engine_connection_as_default

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

NOTHING: Any = object()  # What a waiter has seen before its first answer.
FAST_POLL_SECONDS, SLOW_POLL_SECONDS = 0.02, 0.1
EAGER_POLL_SECONDS = 0.002  # Where the pauses begin for a new waiter, since many tasks are over at once.
REST_PER_EFFORT = 2  # So that the looks take about a third of the time, however many wait.
LONGEST_PAUSE_IN_OUTAGE = 1.0
LINGER_SECONDS = 1.0  # For how long the thread and its connection outlast the last waiter.
FIRST_LOOK_SECONDS = 1.0

logger = logging.getLogger("belfry")


@dataclass(frozen=True, eq=False)
class Watch(Generic[K, V]):
    """A question about many things at once. `look` leaves out those of which it has nothing to say yet."""

    look: Callable[[set[K]], Mapping[K, V]]
    seconds: float = FAST_POLL_SECONDS  # The time between two looks, once nobody is new.


class Waiter(Generic[K, V]):
    """Within its `with` block, it waits for an answer about its key other than the one it has `seen`."""

    def __init__(self, watch: Watch[K, V], key: K, seen: V = NOTHING) -> None:
        self.watch, self.key, self.seen = watch, key, seen
        self.loop = asyncio.get_running_loop()
        self.answer: asyncio.Future[V] = self.loop.create_future()
        self.was_looked_for = False

    def __enter__(self) -> Self:
        _watcher.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _watcher.remove([self])
        self.answer.cancel()

    async def wait(self, seconds: float | None) -> bool:
        """Return whether the answer has come. A time that is too short for one look is stretched a little."""
        await asyncio.wait([self.answer], timeout=seconds)
        give_up_at = time.monotonic() + FIRST_LOOK_SECONDS
        while not (self.answer.done() or self.was_looked_for) and time.monotonic() < give_up_at:
            await asyncio.wait([self.answer], timeout=FAST_POLL_SECONDS)
        return self.answer.done()


_Answers = dict[Waiter[Any, Any], Any]


@dataclass
class _Pace:
    """When to look for the waiters of one watch. Its times are those of `time.monotonic`."""

    joined_at: float = -math.inf  # That of the newest waiter which has had no answer yet.
    looked_at: float = -math.inf
    effort: float = 0.0
    rest: float = 0.0

    def note_look(self, began: float, outage_pause: float) -> None:
        self.looked_at = time.monotonic()
        # One slow look may only have met a pause of the process, which a long rest would triple.
        earlier, self.effort = self.effort, self.looked_at - began
        self.rest = outage_pause or REST_PER_EFFORT * min(earlier, self.effort)

    def due(self, watch: Watch[Any, Any]) -> float:
        waited = self.looked_at - self.joined_at if self.looked_at > self.joined_at else 0.0
        return self.looked_at + max(self.rest, min(EAGER_POLL_SECONDS + waited / 5, watch.seconds))


class _Watcher:
    def __init__(self) -> None:
        self._waiters: dict[Watch[Any, Any], set[Waiter[Any, Any]]] = defaultdict(set)
        self._paces: dict[Watch[Any, Any], _Pace] = defaultdict(_Pace)
        self._changed = threading.Condition()
        self._is_running = False
        self._outage_pause = 0.0

    def add(self, waiter: Waiter[Any, Any]) -> None:
        with self._changed:
            if not self._is_running:
                threading.Thread(target=self._run, name="belfry-waiters", daemon=True).start()
                self._is_running = True
            pace = self._paces[waiter.watch]
            was_due = pace.due(waiter.watch)
            if waiter.seen is NOTHING:  # One that follows updates comes back after each, and keeps its pace.
                pace.joined_at = time.monotonic()
            if waiter.watch not in self._waiters or pace.due(waiter.watch) < was_due:
                self._changed.notify()
            self._waiters[waiter.watch].add(waiter)

    def remove(self, waiters: list[Waiter[Any, Any]]) -> None:
        with self._changed:
            for waiter in waiters:
                self._waiters[waiter.watch].discard(waiter)
                if not self._waiters[waiter.watch]:
                    del self._waiters[waiter.watch]

    def _run(self) -> None:
        with engine_connection_as_default():
            while waiters := self._next_due():
                watch, began = waiters[0].watch, time.monotonic()
                self._serve(watch, waiters)
                self._paces[watch].note_look(began, self._outage_pause)
            db.disconnect()

    def _next_due(self) -> list[Waiter[Any, Any]]:
        """Sleep until a watch is due, and return its waiters. With none left, the thread is to end."""
        with self._changed:
            while self._waiters or self._changed.wait_for(lambda: self._waiters, LINGER_SECONDS):
                due = {watch: self._paces[watch].due(watch) for watch in self._waiters}
                watch = min(due, key=due.__getitem__)
                if (left := due[watch] - time.monotonic()) <= 0:
                    return [*self._waiters[watch]]
                self._changed.wait(left)
            self._is_running = False
            return []

    def _serve(self, watch: Watch[Any, Any], waiters: list[Waiter[Any, Any]]) -> None:
        """A waiter that comes during the look is left for the next, since this one may be older than it."""
        # A result that cannot be read must fail only those who wait for it, so its key is singled out.
        parts = Halving([*{waiter.key for waiter in waiters}])
        for part in parts:
            keys = {*part}
            asking = [waiter for waiter in waiters if waiter.key in keys]
            try:
                answers = _news(asking, db.retry_once(partial(watch.look, keys)))
            except Exception as error:
                if db_errors.is_transient(error):
                    self._note_outage(error)
                    return
                if not parts.split(part):
                    self._deliver(dict.fromkeys(asking, error), asyncio.Future.set_exception)
            else:
                self._deliver(answers, asyncio.Future.set_result)
        self._outage_pause = 0.0
        for waiter in waiters:
            waiter.was_looked_for = waiter.was_looked_for or waiter in self._waiters.get(watch, ())

    def _note_outage(self, error: Exception) -> None:
        db.disconnect()
        if not self._outage_pause:
            logger.warning("The database is not available. Those who wait go on waiting: %s", error)
        self._outage_pause = min(2 * (self._outage_pause or FAST_POLL_SECONDS), LONGEST_PAUSE_IN_OUTAGE)

    def _deliver(self, answers: _Answers, resolve: Callable[[Any, Any], None]) -> None:
        self.remove([*answers])
        by_loop: dict[asyncio.AbstractEventLoop, _Answers] = defaultdict(dict)
        for waiter, answer in answers.items():
            by_loop[waiter.loop][waiter] = answer
        for loop, its_answers in by_loop.items():
            with suppress(RuntimeError):  # The loop was closed with its waiters still waiting.
                loop.call_soon_threadsafe(_resolve_all, its_answers, resolve)


def _news(waiters: list[Waiter[Any, Any]], found: Mapping[Any, Any]) -> _Answers:
    """Those who wait for the same thing each get a copy, since one of them may change its result."""
    answers, given = {}, set()
    for waiter in waiters:
        if waiter.key in found and (answer := found[waiter.key]) != waiter.seen:
            answers[waiter] = deepcopy(answer) if waiter.key in given else answer
            given.add(waiter.key)
    return answers


def _resolve_all(answers: _Answers, resolve: Callable[[Any, Any], None]) -> None:
    for waiter, answer in answers.items():
        if not waiter.answer.done():
            resolve(waiter.answer, answer)


_watcher = _Watcher()


def _start_afresh() -> None:
    global _watcher
    _watcher = _Watcher()


os.register_at_fork(after_in_child=_start_afresh)
