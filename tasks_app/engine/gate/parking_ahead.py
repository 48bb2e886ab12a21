"""Parking, all at once, the fair tasks that stand behind one that cannot start, and share its obstacle.

A claim reads only the head of its queue, where each key has one task in each round. If a key's next 3,000
calls were all under a full limit, it would take many rounds to get to a call behind them that can start.
Parking is always safe, since a parked task is woken whenever its key has room.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import TASKS
from tasks_app.engine.gate.rules import DueTask, Rulebook
from tasks_app.models import WorkerTask

# Most obstacles stop few tasks, so the first look is short, and each further one is that many times as long.
FIRST_LOOK = 8
MAX_IN_A_STATEMENT = 5000
MAX_IN_A_CLAIM = 10_000  # The tasks that the claim starts have to wait for this.


class Stuck(NamedTuple):
    task: DueTask
    obstacle: int  # The key of the limit that it waits for.


def find(last: Mapping[int, Stuck], rulebook: Rulebook) -> list[Stuck]:
    """Lock and return, in order, the tasks right behind the `last` of each fair key that are as stuck."""
    found: list[Stuck] = []
    look = FIRST_LOOK
    while last and (size := min(look, min(MAX_IN_A_STATEMENT, MAX_IN_A_CLAIM - len(found)) // len(last))):
        going_on = {}
        for fair_key, tasks in _following(last, size).items():
            obstacle = last[fair_key].obstacle
            for task in tasks:
                entry = rulebook.entry(task)
                if entry.terms.renewed or all(key != obstacle for _, key in entry.bound):
                    break
                found.append(Stuck(task, obstacle))
            else:
                if len(tasks) == size:
                    going_on[fair_key] = found[-1]
        last, look = going_on, look * FIRST_LOOK
    return found


def _following(last: Mapping[int, Stuck], size: int) -> dict[int, list[DueTask]]:
    sql = db.dialect()
    lines = [(fair_key, task.virtual_time, task.id) for fair_key, (task, _) in last.items()]
    first = f"""SELECT id FROM {TASKS} WHERE fair_key = k AND limit_key IS NULL AND lock_token IS NULL
                AND (virtual_time, id) > (after_time, after_id)
                ORDER BY limit_key, virtual_time, id LIMIT {size} {sql.skip_locked}"""
    ids = f"SELECT found.value FROM {sql.for_each(sql.number_rows('k, after_time, after_id', lines), first)}"
    rows = db.probe(f"SELECT {DueTask.columns()} FROM {TASKS} WHERE id {sql.among_results(ids)}")
    following: dict[int, list[DueTask]] = {}
    for task in sorted((DueTask(*row) for row in rows), key=lambda task: (task.virtual_time, task.id)):
        following.setdefault(task.fair_key or 0, []).append(task)
    return following


def park(stuck: list[Stuck], virtual_times: Mapping[int, int]) -> None:
    for start in range(0, len(stuck), MAX_IN_A_STATEMENT):
        rows = [
            {"id": task.id, "limit_key": obstacle, "virtual_time": virtual_times[task.id]}
            | {"parked": True, "is_moved_up": False}
            for task, obstacle in stuck[start : start + MAX_IN_A_STATEMENT]
        ]
        bulk.update_rows(WorkerTask, rows)
