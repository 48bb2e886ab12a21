"""Moving tasks between the future table and the worker table. A task keeps its id."""

from collections.abc import Sequence

from tasks_app.core.options import resolved
from tasks_app.engine import db, wakeups
from tasks_app.engine.dialects import FUTURE, TASKS
from tasks_app.engine.outcomes import NextAttempt
from tasks_app.models import FutureTask, WorkerTask
from tasks_app.models.tasks import LiveTask

MOVE_ROWS = 5000
_CARRIED = ["id", *(field.name for field in LiveTask._meta.fields)]


def move_due() -> int:
    """Make up to `MOVE_ROWS` due tasks ready, the earliest first, and return how many."""
    sql = db.dialect()
    with db.transaction(on_indexes=True):
        due = db.query(f"""SELECT id, queue FROM {FUTURE} WHERE execution_time <= {sql.now}
                           ORDER BY execution_time LIMIT {MOVE_ROWS} {sql.skip_locked}""")
        if due:
            move_in([task_id for task_id, _ in due])
        for queue in {queue for _, queue in due}:
            wakeups.ring(queue)
    return len(due)


def move_in(ids: Sequence[int]) -> None:
    """Move future rows, which the caller has locked, to the worker table."""
    columns, chosen = ", ".join(_CARRIED), f"FROM {FUTURE} WHERE id {db.among(ids)}"
    db.script((f"INSERT INTO {TASKS} ({columns}) SELECT {columns} {chosen}", f"DELETE {chosen}"))


def copy_out(next_attempts: dict[int, NextAttempt], token: int) -> None:
    """Give the tasks that the token still holds their next attempt, unless they have been cancelled."""
    now = db.now()
    going_on = WorkerTask.objects.filter(id__in=next_attempts, lock_token=token, cancelled=False)
    successors = []
    for row in going_on.select_for_update().values(*_CARRIED):
        next_attempt = next_attempts[row["id"]]
        when = resolved(next_attempt.when, now)
        columns = {**row, "unknown_since": None, **next_attempt.changes()}
        successors.append(FutureTask(**columns, execution_time=when, is_retry=True))
    FutureTask.objects.bulk_create(successors)
