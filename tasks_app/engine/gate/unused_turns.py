"""Passing the turns of fair tasks that did not start on to the later tasks of their key.

A key with 3,000 tasks has the next 3,000 virtual times. If those are cancelled, absorbed or held, its next
task would wait for 3,000 rounds in which the key starts nothing. So that task is moved up.

A key's tasks stand in several *lines*: one for those that have never been parked, and one for each limit that
has parked some. No line waits for another. A line may be of any length, so only its first tasks are moved,
and marked. A claim that meets such a mark moves the next ones.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import TASKS
from tasks_app.engine.gate import parking_ahead
from tasks_app.engine.gate.parking_ahead import Stuck
from tasks_app.engine.gate.rules import DueTask, Rulebook

MOVED_IN_A_LINE, MOVED_IN_ALL = 256, 5000  # By one claim.
# So many tasks of a line that seems unable to start are tried in each round. More would delay the other keys.
TRIED_IN_A_ROUND = 64


class Line(NamedTuple):
    fair_key: int
    limit_key: int | None


class _Move(NamedTuple):
    """The first `size` tasks from the virtual time `behind` on get the times from `to` on."""

    behind: int
    to: int
    size: int = 1
    in_a_round: int = 1


class UnusedTurns:
    """Follows the fair tasks of one claim."""

    def __init__(self) -> None:
        self._left: defaultdict[Line, list[DueTask]] = defaultdict(list)
        self._started: set[Line] = set()
        self._joining: defaultdict[Line, list[DueTask]] = defaultdict(list)
        self._last_stuck: dict[int, Stuck] = {}  # By fair key, if its latest task that was never parked is.
        self._cleared: set[Line] = set()  # Those of which tasks have been parked ahead.

    def note(
        self,
        task: DueTask,
        *,
        has_started: bool = False,
        parked_on: int | None = None,
        absorbed_on: int | None = None,
    ) -> None:
        """Note a task that starts, is parked, or else ends, as one does that was absorbed under a key."""
        if not task.fair_key or (parked_on and parked_on == task.parked_on):
            return
        line = Line(task.fair_key, task.parked_on)
        self._left[line].append(task)
        if has_started:
            self._started.add(line)
        if parked_on and task.parked_on is None:
            self._joining[Line(task.fair_key, parked_on)].append(task)
        if task.parked_on is None:
            self._last_stuck.pop(task.fair_key, None)
            if obstacle := parked_on or absorbed_on:
                self._last_stuck[task.fair_key] = Stuck(task, obstacle)

    def park_ahead(self, rulebook: Rulebook) -> tuple[set[int], dict[int, int]]:
        """Park what is stuck behind the noted tasks.

        Return the keys that it waits for, and new virtual times for the noted tasks that are to be parked.
        """
        stuck = parking_ahead.find(self._last_stuck, rulebook)
        noted = [task.id for tasks in self._joining.values() for task in tasks]
        for task, obstacle in stuck:
            self._joining[Line(task.fair_key or 0, obstacle)].append(task)
            self._cleared.add(Line(task.fair_key or 0, None))
        times = self._times_of_parked()
        parking_ahead.park(stuck, times)
        return {obstacle for _, obstacle in stuck}, {task_id: times[task_id] for task_id in noted}

    def _times_of_parked(self) -> dict[int, int]:
        """Return virtual times that put the newly parked tasks at the ends of their new lines."""
        if not self._joining:
            return {}
        last = f"""SELECT virtual_time FROM {TASKS} WHERE fair_key = k AND limit_key = of_limit
                   ORDER BY virtual_time DESC LIMIT 1"""
        lines = db.dialect().number_rows("k, of_limit", [(key, limit or 0) for key, limit in self._joining])
        times = {}
        for fair_key, limit_key, end in db.probe(f"SELECT k, of_limit, ({last}) FROM {lines}"):
            previous = end or 0
            for task in self._joining[Line(fair_key, limit_key)]:
                times[task.id] = previous = max(task.virtual_time, previous + 1)
        return times

    def statements(self) -> db.Statements:
        moves = {}
        size = max(min(MOVED_IN_A_LINE, MOVED_IN_ALL // max(len(self._left), 1)), 2)
        for line, tasks in self._left.items():
            times = [task.virtual_time for task in tasks]
            has_started = line in self._started
            if line in self._cleared:  # The next task is either the first that may start, or as stuck.
                moves[line] = _Move(min(times), max(times))
            elif any(task.is_moved_up for task in tasks):
                in_a_round = 1 if has_started else TRIED_IN_A_ROUND
                moves[line] = _Move(min(times), max(times) + 1, size, in_a_round)
            elif not has_started:  # It may be an exception, so at first the next task is only marked.
                moves[line] = _Move(min(times), max(times) + 1)
        return _moving(moves, [task.id for tasks in self._left.values() for task in tasks]) if moves else ()


def pass_on(cancelled: Iterable[tuple[Line, int]]) -> None:
    """Give the first turn that each line has lost, given by its virtual time, to the next task."""
    latest_first = sorted(cancelled, key=lambda each: -each[1])
    if statements := _moving({line: _Move(time, time) for line, time in latest_first}, ()):
        db.probe(*statements)


def _moving(moves: Mapping[Line, _Move], leaving: Collection[int]) -> db.Statements:
    times, marked = {}, []
    for line, tasks in _next_in_lines(moves, leaving).items():
        move = moves[line]
        for place, (time, task_id, is_marked) in enumerate(sorted(tasks)):
            new_time = move.to + place // move.in_a_round
            if move.size > 1 and move.in_a_round == 1:
                # If the last one had to move, there is a gap behind it, or more that are crowded together.
                needs_mark = place == move.size - 1 and new_time != time
            else:
                new_time, needs_mark = min(new_time, time), True
            if (new_time, needs_mark) != (time, is_marked):
                times[task_id] = new_time
                marked += [task_id] * needs_mark
    if not times:
        return ()
    sql = db.dialect()
    free = f"SELECT id FROM {TASKS} WHERE id {db.among(times)} {sql.skip_locked}"
    return (
        f"""UPDATE {TASKS} SET virtual_time = {sql.number_for_id(times)}, is_moved_up = id {db.among(marked)}
            WHERE id {sql.among_results(free)}""",
    )


def _next_in_lines(moves: Mapping[Line, _Move], leaving: Collection[int]) -> dict[Line, list[db.Row]]:
    """Return the virtual time, the id and the mark of each task that the moves concern."""
    sql, alike = db.dialect(), defaultdict(list)
    for (fair_key, limit_key), move in moves.items():
        of_limit = "IS NULL" if limit_key is None else "= of_limit"
        alike[of_limit, move.size].append((fair_key, limit_key or 0, move.behind))
    statements = []
    for (of_limit, size), lines in alike.items():
        first = f"""SELECT id FROM {TASKS} WHERE fair_key = k AND limit_key {of_limit}
                    AND virtual_time >= behind AND lock_token IS NULL AND NOT id {db.among(leaving)}
                    ORDER BY limit_key, virtual_time, id LIMIT {size}"""
        ids = f"SELECT found.value FROM {sql.for_each(sql.number_rows('k, of_limit, behind', lines), first)}"
        statements.append(f"""SELECT fair_key, limit_key, virtual_time, id, is_moved_up FROM {TASKS}
                              WHERE id {sql.among_results(ids)}""")
    found = defaultdict(list)
    for fair_key, limit_key, *task in db.probe(*statements):
        found[Line(fair_key, limit_key)].append(tuple(task))
    return found
