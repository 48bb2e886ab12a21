"""Start-time fair queueing. A fair task gets a virtual time when it becomes due, and claims go by that.

It follows both the last of its key and the clock of its lane, which is its queue and priority. Only claims
move the clock, so enqueueing locks nothing. Tasks that have been parked do not count: see `unused_turns`.
"""

from collections.abc import Iterable

from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import CLOCKS, TASKS
from tasks_app.engine.gate.rules import DueTask


def lane(queue: str, priority: int) -> int:
    return db.digest("lane", queue, priority)


def next_virtual_time(key: int | str, in_lane: int | str) -> str:
    """An expression in SQL, over numbers or columns."""
    last = f"""SELECT virtual_time FROM {TASKS} WHERE fair_key = {key} AND limit_key IS NULL
               ORDER BY limit_key DESC, virtual_time DESC LIMIT 1"""
    clock = f"SELECT virtual_time FROM {CLOCKS} WHERE lane = {in_lane}"
    return f"1 + {db.dialect().greatest}(coalesce(({last}), 0), coalesce(({clock}), 0))"


def virtual_times(tasks: Iterable[tuple[int | None, str, int]]) -> list[int]:
    """Return the virtual time for each key, queue and priority, in order. With no key it is 0."""
    tasks = list(tasks)
    lanes = [(key, lane(queue, priority)) for key, queue, priority in set(tasks) if key]
    if not lanes:
        return [0] * len(tasks)
    given = db.dialect().number_rows("k, of_lane", lanes)
    times: dict[int, int] = dict(db.probe(f"SELECT k, {next_virtual_time('k', 'of_lane')} FROM {given}"))
    assigned = []
    for key, _, _ in tasks:
        assigned.append(times[key] if key else 0)
        if key:
            times[key] += 1
    return assigned


class Clocks:
    """How far the starts of one claim move the clocks."""

    def __init__(self) -> None:
        self._started: dict[tuple[str, int], list[int]] = {}

    def add(self, queue: str, task: DueTask) -> None:
        self._started.setdefault((queue, task.priority), []).append(task.virtual_time)

    def statements(self) -> db.Statements:
        # By one for each start at most, or a task that passes its key's held ones would carry it far.
        least = db.dialect().least
        return tuple(
            f"""INSERT INTO {CLOCKS} (lane, virtual_time)
                VALUES ({lane(*where)}, {min(max(times), len(times))}) ON CONFLICT (lane)
                DO UPDATE SET virtual_time = {least}({max(times)}, {CLOCKS}.virtual_time + {len(times)})
                WHERE {CLOCKS}.virtual_time < {max(times)}"""
            for where, times in sorted(self._started.items())
        )
