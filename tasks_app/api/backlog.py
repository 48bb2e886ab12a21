"""The length of a queue, for code that holds work back while the workers are behind."""

from tasks_app.core.celery_internals import project_app
from tasks_app.core.options import DEFAULT_QUEUE, checked_queue
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import TASKS
from tasks_app.exceptions import InvalidInput

MOST_COUNTED = 10**9


def backlog(queue: str | None = None, *, up_to: int = 10_000) -> int:
    """Return how many tasks are due and have not started, in one queue or in all, but at most `up_to`.

    Celery's default queue may be given by its own name. It is one query, which stops counting at `up_to`.
    """
    if type(up_to) is not int or not 0 < up_to <= MOST_COUNTED:
        raise InvalidInput(f"`up_to` must be a whole number from 1 to {MOST_COUNTED:,}, not {up_to!r}.")
    if queue is not None and checked_queue(queue) == project_app().conf.task_default_queue:
        queue = DEFAULT_QUEUE
    in_queue = "" if queue is None else "AND queue = %(queue)s"
    # Ready and held tasks each have an index of their own.
    statement = f"""SELECT count(*) FROM (
        SELECT 1 FROM {TASKS} WHERE lock_token IS NULL AND NOT parked {in_queue}
        UNION ALL SELECT 1 FROM {TASKS} WHERE parked {in_queue} LIMIT {up_to:d}) AS due"""
    return int(db.query(statement, queue=queue)[0][0])
