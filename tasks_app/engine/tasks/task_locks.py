"""The lock on a task: a token in its row, which every write about the attempt must show.

Each claim has a new random token. A process that was taken for dead, and whose task has gone to another,
still has the old token, so its writes match no row.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import NamedTuple

from tasks_app.core import progress
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.db import Pipeline
from tasks_app.engine.database.dialects import TASKS, TOKEN_OR_ZERO
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.models import Revocation, WorkerTask


class Lock(NamedTuple):
    """What a claim writes on its tasks."""

    token: int
    key: int  # See `lock_key`.
    worker: str | None


_HALF = 31  # Bits of a token.


COLUMNS = f"""id, type, name, data, options, attempt, attempts, crashes, owner_kind, owner_id, owner_step,
             limit_key, unknown_since, cancelled, lock_token, headers, external_id, keys, max_running,
             EXISTS (SELECT 1 FROM {Revocation._meta.db_table})"""


def new_prefix() -> int:
    return secrets.randbelow(2**_HALF - 1) + 1


def new_token(prefix: int | None = None) -> int:
    """A process keeps one prefix for as long as it has tasks, so that rescue can find all its claims."""
    return (prefix or new_prefix()) << _HALF | secrets.randbits(_HALF)


def prefix_of(token: int) -> int:
    return token >> _HALF


def tokens_with(prefix: int) -> tuple[int, int]:
    """Return the first and the last."""
    return prefix << _HALF, (prefix + 1 << _HALF) - 1


def by_token(tasks: Iterable[ClaimedTask]) -> dict[int, list[int]]:
    ids = defaultdict(list)
    for task in tasks:
        ids[task.token].append(task.id)
    return ids


def still_claimed(tasks: Sequence[ClaimedTask]) -> str:
    """The condition on the rows of these tasks that each still has its token."""
    ids = by_token(tasks)
    if len(ids) == 1:
        return f"id {db.among(ids[tasks[0].token])} AND {TOKEN_OR_ZERO} = {tasks[0].token:d}"
    cases = " ".join(f"WHEN {token:d} THEN id {db.among(each)}" for token, each in ids.items())
    return f"id {db.among([task.id for task in tasks])} AND CASE lock_token {cases} END"


def store_output(tasks: Iterable[ClaimedTask]) -> None:
    """Show the output, logs and progress of running tasks."""
    for task in tasks:
        task.publish_at = None
        db.query(
            f"""UPDATE {TASKS} SET output = %(output)s, log = %(log)s, progress = %(progress)s
                WHERE {still_claimed([task])}""",
            output=task.stored_output() if isinstance(task.output, str) else None,
            log=task.logged and task.logged.text(),
            progress=task.reported and progress.as_stored(*task.reported),
        )


def lock_key(node_id: int, pid: int) -> int:
    """Who has the lock, as people read it: a 1, three digits of node id, and eight of pid."""
    return int(f"1{node_id:03}{pid:08}")


def lock_statement() -> str:
    """The start of the UPDATE that puts a `Lock` on tasks. Its parameters are the lock's fields."""
    now = db.dialect().now
    return f"""UPDATE {TASKS} SET lock_token = %(token)s, lock_key = %(key)s, worker = %(worker)s,
                                  lock_time = {now}, lock_renewed_at = {now}, parked = false"""


def lock(
    ids: Sequence[int],
    token: int,
    key: int,
    worker: str | None,
    statements: Pipeline | None = None,
    in_sequence: Sequence[int] = (),
) -> list[ClaimedTask]:
    """Put the token on those of the tasks that are free, and return them. Every later write must show it.

    It commits the transaction of `statements`, if they have one.
    """
    statements = statements or Pipeline()
    among, parameters = bulk.among("ids", ids)
    # Not as a parameter, which a prepared statement would search from its start for each row.
    is_mixed = 0 < len(in_sequence) < len(ids)
    is_in_sequence = f"id {db.among(in_sequence)}" if is_mixed else bool(in_sequence)
    changes = f"{lock_statement()}, in_sequence = {is_in_sequence}"
    statements.defer(
        *db.dialect().by_index(db.Preparable(f"{changes} WHERE id {among} AND {TOKEN_OR_ZERO} = 0"))
    )
    # Read after the commit, so that no row stays locked while a slow or frozen process receives its payloads.
    statements.commit()
    reading = db.dialect().by_index(db.Preparable(_reading(among)))
    rows = statements.send(*reading, token=token, key=key, worker=worker, **parameters)
    return _in_order(ids, rows)


def unlock(ids: Sequence[int], token: int, alone: Sequence[int] = (), first: db.Statements = ()) -> None:
    """Free tasks, after the statements in `first`. Those in `alone` will get a claim each."""
    unlocking = f"""UPDATE {TASKS} SET lock_token = NULL, lock_key = 0, worker = NULL, lock_time = NULL,
                                       lock_renewed_at = NULL, alone = alone OR id {db.among(alone)}
                    WHERE id {db.among(ids)} AND {TOKEN_OR_ZERO} = %(token)s"""
    db.script((*first, unlocking), token=token)


def read_claimed(ids: Sequence[int], token: int) -> list[ClaimedTask]:
    """Return those of the tasks that the token holds, in the order given."""
    return _in_order(ids, db.query(_reading(db.among(ids)), token=token))


def recover(ids: Sequence[int], token: int) -> list[ClaimedTask]:
    """Return what a `lock` took whose reply was lost.

    The server may still be committing it. If we looked now and found nothing, the tasks would get our token a
    moment later, and be rescued as if they had started. So we first wait for the locks on their rows.
    """
    with db.transaction():
        list(
            WorkerTask.objects.filter(id__in=db.id_list(ids)).order_by("id").select_for_update().values("id")
        )
    return read_claimed(ids, token)


def _reading(among: str) -> str:
    return f"SELECT {COLUMNS} FROM {TASKS} WHERE id {among} AND {TOKEN_OR_ZERO} = %(token)s"


def _in_order(ids: Sequence[int], rows: list[db.Row]) -> list[ClaimedTask]:
    by_id = {task.id: task for task in starmap(ClaimedTask, rows)}
    return [by_id[task_id] for task_id in ids if task_id in by_id]
