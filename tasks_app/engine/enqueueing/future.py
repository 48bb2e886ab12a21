"""Moving tasks between the future table and the worker table. A task keeps its id."""

from collections.abc import Sequence

from tasks_app.core.options import resolved
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import FUTURE, TASKS, TOKEN_OR_ZERO
from tasks_app.engine.gate import fairness
from tasks_app.engine.rings import wakeups
from tasks_app.engine.tasks.outcomes import NextAttempt
from tasks_app.models import FutureTask
from tasks_app.models.tasks import LiveTask

MOVE_ROWS = 5000
MAX_LANES = 1000
_CARRIED = ["id", *(field.name for field in LiveTask._meta.fields)]


def move_due() -> int:
    """Make about `MOVE_ROWS` due tasks ready, the earliest first, and return how many."""
    sql = db.dialect()
    with db.transaction(on_indexes=True):
        due = db.query(f"""SELECT id, queue FROM {FUTURE} WHERE execution_time <= {sql.now}
                           ORDER BY execution_time LIMIT {MOVE_ROWS} {sql.skip_locked}""")
        if len(due) == MOVE_ROWS:
            due = [*{*due, *_due_in_each_lane()}]
        if due:
            move_in([task_id for task_id, _ in due])
        for queue in {queue for _, queue in due}:
            wakeups.ring(queue)
    return len(due)


def _due_in_each_lane() -> list[db.Row]:
    """So that a backlog keeps no other queue or priority waiting, each has some of its tasks moved too."""
    sql = db.dialect()
    first = f"SELECT id FROM {FUTURE} WHERE {{}} ORDER BY queue, priority, execution_time LIMIT 1"
    of_lane = {name: f"(SELECT {name} FROM {FUTURE} WHERE id = lanes.id)" for name in ("queue", "priority")}
    next_priority = first.format(f"queue = {of_lane['queue']} AND priority > {of_lane['priority']}")
    next_queue = first.format(f"queue > {of_lane['queue']}")
    lanes = db.query(f"""
        WITH RECURSIVE lanes(id, number) AS (
            SELECT ({first.format("true")}), 1
            UNION ALL
            SELECT coalesce(({next_priority}), ({next_queue})), number + 1 FROM lanes
            WHERE id IS NOT NULL AND number < {MAX_LANES}
        )
        SELECT {of_lane["queue"]}, {of_lane["priority"]} FROM lanes
        WHERE (SELECT execution_time FROM {FUTURE} WHERE id = lanes.id) <= {sql.now}
    """)
    # Compared as a row, so that the planner cannot walk the index of times through the backlog.
    due = f"""SELECT id, queue FROM {FUTURE} WHERE queue = %(queue)s AND priority >= %(priority)s
                AND (priority, execution_time) <= (%(priority)s, {sql.now})
              ORDER BY priority, execution_time LIMIT {MOVE_ROWS // max(len(lanes), 1)} {sql.skip_locked}"""
    return [row for queue, priority in lanes for row in db.query(due, queue=queue, priority=priority)]


def move_in(ids: Sequence[int]) -> None:
    """Move future rows, which the caller has locked, to the worker table."""
    columns, chosen = ", ".join(_CARRIED), f"FROM {FUTURE} WHERE id {db.among(ids)}"
    virtual_time = "0"
    if fair := sorted(db.query(f"SELECT id, fair_key, queue, priority {chosen} AND fair_key IS NOT NULL")):
        times = zip([row[0] for row in fair], fairness.virtual_times(row[1:] for row in fair), strict=True)
        virtual_time = f"coalesce({db.dialect().number_for_id(dict(times))}, 0)"
    moving = f"""INSERT INTO {TASKS} ({columns}, due_time, virtual_time)
                 SELECT {columns}, execution_time, {virtual_time} {chosen}"""
    db.script((moving, f"DELETE {chosen}"))


def copy_out(next_attempts: dict[int, NextAttempt], token: int) -> None:
    """Give the tasks that the token still holds their next attempt, unless they have been cancelled."""
    now, successors = db.now(), []
    going_on = f"""SELECT {", ".join(_CARRIED)} FROM {TASKS}
                   WHERE id {db.among(next_attempts)} AND {TOKEN_OR_ZERO} = {token:d} AND NOT cancelled"""
    for row in db.query(f"{going_on} {db.dialect().for_update}"):
        next_attempt = next_attempts[row[0]]
        when = max(resolved(next_attempt.when, now), now)
        changes = {"unknown_since": None, "is_retry": True, "execution_time": when, **next_attempt.changes()}
        successors.append(dict(zip(_CARRIED, row, strict=True)) | changes)
    bulk.insert_rows(FutureTask, successors)
