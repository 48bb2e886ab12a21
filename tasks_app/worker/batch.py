"""Running the tasks of one claim in turn, without letting a slow one hold up the others."""

import logging
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tasks_app.engine import db, wakeups
from tasks_app.engine.claim import Claim, hand_back
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.outcomes import Outcome
from tasks_app.engine.settle import settle_surely
from tasks_app.worker import events
from tasks_app.worker.execute import Executor

T = TypeVar("T")

PATIENCE_SECONDS = 0.1
# Slow tasks tend to come together, so this many of those that follow one get a claim each.
SUSPECTS = 16

logger = logging.getLogger("belfry")


class Batch:
    """Two threads share the deques, and whichever pops an item deals with it."""

    def __init__(self, queue: str, claim: Claim, clock_offset: float) -> None:
        self._clock_offset = clock_offset
        self._queue = queue
        self._claim = claim
        self._unstarted = deque(claim.tasks)
        self._finished: deque[Outcome] = deque()
        self._current: ClaimedTask | None = None
        self._over = threading.Event()
        self._releasing = threading.Lock()

    def run(self, executor: Executor, relief: ThreadPoolExecutor) -> list[Outcome]:
        """Run and settle the tasks, and return their outcomes."""
        if len(self._unstarted) == 1:
            events.started(self._unstarted[0])
        elif not db.in_transaction():  # Another thread could not see the caller's rows.
            relief.submit(self._relieve)
        endings = []
        try:
            for task in _popped(self._unstarted):
                self._current = task
                ending = executor.execute(task, self._clock_offset)
                self._current = None
                endings.append(ending)
                if ending.run_id is None:
                    self._finished.append(ending)
        finally:
            self._over.set()
            self._release()
        return endings

    def _relieve(self) -> None:
        if self._over.wait(PATIENCE_SECONDS):
            return
        try:
            if slow := self._current:
                events.started(slow)
            self._release()
        except Exception:
            logger.exception("Cannot release the tasks beside a slow one. Upkeep will rescue them.")
        finally:
            db.disconnect()

    def _release(self) -> None:
        """Hand back what has not started, and settle what has finished."""
        with self._releasing:
            if tasks := list(_popped(self._unstarted)):
                db.persistently(lambda: hand_back(tasks, alone=[task.id for task in tasks[:SUSPECTS]]))
                wakeups.ring(self._queue)
            settle_surely(list(_popped(self._finished)))


def _popped(items: deque[T]) -> Iterator[T]:
    try:
        while True:
            yield items.popleft()
    except IndexError:
        return
