"""Reading past dead rows. While a snapshot such as pg_dump's is open, PostgreSQL can remove none of them.

They pile up at the very start of the indexes that a claim reads. A process that finds that slow remembers
where the live rows began, starts from there, and reads from the very start only now and then.
"""

import time
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import TASKS

SLOW_SECONDS = 0.01
MANY_DEAD_TUPLES = 100_000
# So that reading from the start takes a small share of the time.
PAUSE_FACTOR = 10
LATE_IDS = 1000  # Ids are not committed in order.
MAX_PRIORITIES = 8
RUNNING_SECONDS, CLOCK_MARGIN = 5.0, 0.25

T = TypeVar("T")
Position = tuple[int, int]  # A virtual time and an id.


def slowed_by_dead_tuples(seconds: float) -> bool:
    """Whether a read that took so long was slowed by dead rows."""
    return seconds > SLOW_SECONDS and bool(
        db.query(db.dialect().dead_rows, table=TASKS)[0][0] > MANY_DEAD_TUPLES
    )


class FullScans:
    """When to read an index from its very start: always, unless dead rows made the last time slow."""

    def __init__(self) -> None:
        self.are_slow = False
        self._next = 0.0

    @property
    def is_due(self) -> bool:
        return not self.are_slow or time.monotonic() >= self._next

    def query(self, read: Callable[[], T]) -> T:
        began = time.monotonic()
        rows = read()
        seconds = time.monotonic() - began
        self.are_slow, self._next = slowed_by_dead_tuples(seconds), began + PAUSE_FACTOR * seconds
        return rows


class ReadyFloor:
    """Where a queue's ready rows begin, by priority. One that appears below waits for the next full scan."""

    def __init__(self) -> None:
        self._at: dict[int, Position] = {}
        self.full_scans = FullScans()

    def move_to(self, priority: int, virtual_time: int, task_id: int) -> None:
        if priority in self._at or len(self._at) < MAX_PRIORITIES:
            self._at[priority] = virtual_time, task_id - LATE_IDS

    def lower_to(self, priority: int, virtual_time: int, task_id: int) -> None:
        if priority in self._at:
            self._at[priority] = min(self._at[priority], (virtual_time, task_id))

    def ranges(self) -> Iterator[str]:
        """Conditions that cover the queue above the floor, in order, and each fit its index."""
        below = ""
        for priority, position in sorted(self._at.items(), reverse=True):
            yield f"{below} AND priority > {priority}"
            yield f"AND priority = {priority} AND (virtual_time, id) >= {position}"
            below = f"AND priority < {priority}"
        yield below


class RunningFloor:
    """For each of the gate's locks, a time before which none of its running tasks was claimed.

    It is noted under the lock, when no other claim of those tasks can be under way.
    """

    def __init__(self) -> None:
        self._since: dict[Hashable, float] = {}
        self._until = 0.0

    def since(self, locks: list[Hashable]) -> float:
        if time.monotonic() >= self._until:
            self._since.clear()
        return min([self._since.get(lock, 0) for lock in locks], default=0)

    def note(self, locks: list[Hashable], earliest: float, seconds: float) -> None:
        if not self._since:
            if not slowed_by_dead_tuples(seconds):
                return
            self._until = time.monotonic() + max(RUNNING_SECONDS, PAUSE_FACTOR * seconds)
        self._since |= dict.fromkeys(locks, earliest - CLOCK_MARGIN)

    def latest_of_any(self) -> float:
        """For a count that may be too low."""
        return max(self._since.values(), default=0) if time.monotonic() < self._until else 0


ready: dict[str, ReadyFloor] = {}
running = RunningFloor()
