"""Running the tasks of one claim one by one, without letting a slow one hold up the others."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from django.db import DEFAULT_DB_ALIAS, connections

from tasks_app.engine.claiming.claim import Claim, hand_back
from tasks_app.engine.claiming.marks import Marker
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.database.connection import engine_connection, engine_connection_as_default
from tasks_app.engine.rings import wakeups
from tasks_app.engine.settling.settle import settle_with_retries
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome

T = TypeVar("T")

# Slow tasks tend to come together. So when one holds up a sequence, this many after it get a claim each.
LIKELY_SLOW = 16


class TaskSequence:
    """The main thread runs it. If a task turns out slow, the monitor's thread lets go of the others.

    Both pop from the same two deques, and a pop is atomic. So an unstarted task is either run by the one or
    handed back by the other, never both, and each outcome is settled by only one of them.
    """

    def __init__(self, queue: str, claim: Claim, *, inline: bool = False) -> None:
        """`inline`, it uses the caller's connection."""
        self.began = time.monotonic()
        self._queue = queue
        self._inline = inline
        self._connection: Callable[[], AbstractContextManager[object]] = (
            nullcontext if inline else engine_connection_as_default
        )
        self._marker = Marker(claim.token) if claim.is_marked else None
        self._unstarted = deque(claim.tasks)
        self._finished: deque[Outcome] = deque()
        self._releasing = threading.Lock()

    @property
    def holds_others(self) -> bool:
        """Whether it has any task but the one that is running."""
        return bool(self._unstarted or self._finished or self._releasing.locked())

    def run(
        self, execute: Callable[[ClaimedTask], Outcome], must_stop: Callable[[], object]
    ) -> list[Outcome]:
        """Run and settle the tasks, and return their outcomes."""
        ended, marker = [], self._marker
        try:
            for task in popped(self._unstarted):
                if must_stop() or (
                    marker and marker.needs_mark_before(task) and not self._mark(marker, task)
                ):
                    self._unstarted.appendleft(task)
                    break
                ended.append(outcome := execute(task))
                if outcome.run_id is None:
                    self._finished.append(outcome)
                    if marker:
                        marker.note(outcome)
        finally:
            self.hand_back_and_settle(likely_slow=0)
            if marker:
                with self._connection():
                    db.retry_through_outages(marker.remove)
        return ended

    def hand_back_and_settle(self, likely_slow: int = LIKELY_SLOW) -> None:
        """Hand back what has not started, and settle what has finished."""
        with self._releasing, self._connection():
            if tasks := list(popped(self._unstarted)):
                db.retry_through_outages(
                    lambda: hand_back(tasks, alone=[task.id for task in tasks[:likely_slow]])
                )
                wakeups.ring(self._queue)
            settle_with_retries(list(popped(self._finished)))

    def _mark(self, marker: Marker, task: ClaimedTask) -> bool:
        if not self._inline:
            # Making it the default connection for each mark would slow the drain of such tasks by a quarter.
            with db_errors.suppress_transient(), engine_connection() as connection:
                return marker.mark(task, connection)
        with self._connection():
            return db.retry_through_outages(lambda: marker.mark(task, connections[DEFAULT_DB_ALIAS]))


def popped(items: deque[T]) -> Iterator[T]:
    try:
        while True:
            yield items.popleft()
    except IndexError:
        return
