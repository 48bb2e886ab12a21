"""Checkpoints: values that a running task stores for its later attempts.

They have a table of their own. One that is made in the task's transaction stays locked until the commit, and
on the task's row that would hold up a cancel or a rescue.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.asyncio import async_unsafe

from tasks_app.core import encryption, registry
from tasks_app.core.options import TaskOptions
from tasks_app.core.step_runner import TimesItsSteps
from tasks_app.engine import duties
from tasks_app.engine.database import db
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.database.dialects import ABSORBED, FUTURE, RUNS, TASKS, TOKEN_OR_ZERO
from tasks_app.exceptions import Interrupted, MissingKey, WrongState
from tasks_app.models import Worker
from tasks_app.models.jobs import JOB
from tasks_app.models.tasks import Checkpoint
from tasks_app.models.workflows import WORKFLOW

DEFAULT_NAME = "checkpoint"  # The name of the one that a task makes itself.
SWEEP_SECONDS = 60.0
SWEEP_ROWS = 5000
CHECKPOINTS = Checkpoint._meta.db_table

# A checkpoint's row is locked first, and only then is the task's lock checked, in a later statement.
# Suppose that a worker freezes in a transaction with a checkpoint, and its task goes to another. The second
# now waits here until that transaction has ended, and so sees the checkpoint exactly if its writes were
# committed. Whatever the first tries after that fails the check.
_LOCK_ROW = f"""INSERT INTO {CHECKPOINTS} (task_id, name) VALUES (%(id)s, %(name)s)
                ON CONFLICT (task_id, name) DO UPDATE SET name = excluded.name"""
_HELD = f"FROM {TASKS} WHERE id = %(id)s AND {TOKEN_OR_ZERO} = %(token)s"
_EXCHANGE = f"""
    UPDATE {CHECKPOINTS} SET value = coalesce(%(value)s, value)
    WHERE task_id = %(id)s AND name = %(name)s AND EXISTS (SELECT 1 {_HELD})
    RETURNING CASE WHEN %(is_read)s THEN value END,
              (SELECT is_stopping FROM {Worker._meta.db_table} WHERE id = (SELECT worker {_HELD}))"""
# A run that is resumed makes a new task for the step that failed, and that may fail in turn before it has
# looked at its checkpoints. If anything else has ended in that run since, such as an undo, the work behind
# the old tasks' checkpoints may be gone, and they do not count.
# With a plain `id`, the planner might search the whole history backwards by its primary key.
_ENDED = f"FROM {RUNS} WHERE owner_id = %(owner)s AND owner_kind = %(kind)s AND final"
_IS_FAILURE_OF_STEP = "status <> 'succeeded' AND coalesce(owner_step, -1) = %(step)s AND type = %(type)s"
_INHERIT = f"""
    INSERT INTO {CHECKPOINTS} (task_id, name, value)
    SELECT %(id)s, name, value FROM {CHECKPOINTS} WHERE name = %(name)s AND task_id IN (
        SELECT task_id {_ENDED}
        AND id + 0 > (SELECT coalesce(max(id + 0), 0) {_ENDED} AND NOT ({_IS_FAILURE_OF_STEP}))
    ) ORDER BY task_id + 0 DESC LIMIT 1 ON CONFLICT (task_id, name) DO NOTHING"""

_not_in_a_coroutine = async_unsafe("In a coroutine, use acheckpoint(), alast_checkpoint() and aiterate().")


class CheckpointedTask(Protocol):
    """The parts of a `ClaimedTask` that its checkpoints need."""

    id: int
    type: str
    token: int
    owner_kind: str | None
    owner_id: int | None
    owner_step: int | None
    unstored_checkpoints: dict[str, str] | None

    @property
    def options(self) -> TaskOptions: ...


class HandOver(BaseException):
    """Ends a task at a checkpoint, for another worker to go on. `except Exception` does not catch it."""


class LacksKey(HandOver):
    """Ends a task whose earlier attempts have saved their place under a key that this worker lacks."""


def decrypted(saved: str) -> str:
    """Return what an earlier attempt at an encrypted task has saved for this one."""
    try:
        return encryption.decrypt(saved)
    except MissingKey as error:
        raise LacksKey(str(error)) from None


def is_hand_over(error: object) -> bool:
    """A task group wraps what its members raise."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_hand_over, error.exceptions))
    return isinstance(error, HandOver)


class _Answer(NamedTuple):
    value: str | None
    worker_is_stopping: bool


@_not_in_a_coroutine
def load(task: CheckpointedTask, name: str) -> str | None:
    """Return a checkpoint as JSON, as the task's own transaction sees it."""
    value = _exchange(task, name, None).value
    return decrypted(value) if value and task.options.encrypt else value


@_not_in_a_coroutine
def save(task: CheckpointedTask, name: str, value: str, *, may_hand_over: bool = True) -> None:
    """Store JSON with the task's open transaction. Outside any, end the attempt if its worker is stopping."""
    open_aliases = [each.alias for each in connections.all(initialized_only=True) if _is_in_transaction(each)]
    if open_aliases and DEFAULT_DB_ALIAS not in open_aliases:
        # It cannot commit with another database's writes, and must not come before them.
        transaction.on_commit(partial(save, task, name, value, may_hand_over=False), using=open_aliases[0])
    elif _exchange(task, name, value).worker_is_stopping and may_hand_over and not open_aliases:
        raise HandOver


def _is_in_transaction(connection: BaseDatabaseWrapper) -> bool:
    if connection.connection is None or connection.in_atomic_block:
        return connection.in_atomic_block
    is_begun_by_hand = connection.alias == DEFAULT_DB_ALIAS and db.dialect().transaction_is_open(
        connection.connection
    )
    return bool(is_begun_by_hand) or not connection.get_autocommit()


def _exchange(task: CheckpointedTask, name: str, value: str | None) -> _Answer:
    """Store the value or, given None, read it. Either needs the task's lock."""
    if isinstance(registry.lookup(task.type), TimesItsSteps):  # Each would go on from another's place.
        raise WrongState(
            "The steps of a @workflow run in one task, and cannot share its checkpoints. "
            "Make the long part a task, and run that with flow.call."
        )
    if (kept := task.unstored_checkpoints) is not None:
        kept.update({} if value is None else {name: value})
        return _Answer(kept.get(name), False)
    if value is not None and task.options.encrypt:
        value = encryption.encrypt(value)
    if _is_in_transaction(connections[DEFAULT_DB_ALIAS]):
        rows = _send(task, name, value)
    else:
        # It needs no session of the task's, and so can outlast an outage.
        with engine_connection_as_default(for_task=True):
            rows = db.retry_through_outages(partial(_send, task, name, value))
    if not rows:
        raise Interrupted(f"Task {task.id} has lost its lock, and with it its checkpoints.")
    return _Answer(*rows[0])


def _send(task: CheckpointedTask, name: str, value: str | None) -> list[db.Row]:
    if task.options.unique:
        # An attempt that has absorbed a newer call owes it the whole work, so it starts with no checkpoints.
        # Nor does it inherit any from an earlier task, which may have absorbed a call after making them.
        [(newest,)] = db.query(f"SELECT max(task_id) FROM {ABSORBED} WHERE leader_id = {task.id:d}")
        name = f"{name}, for task {newest}" if newest else name
    given = {"id": task.id, "token": task.token, "name": name, "value": value, "is_read": value is None}
    if task.owner_kind not in (JOB, WORKFLOW) or task.owner_step is None or task.options.unique:
        return db.script((_LOCK_ROW, _EXCHANGE), **given)
    step = {"kind": task.owner_kind, "owner": task.owner_id, "step": task.owner_step, "type": task.type}
    return db.script((_INHERIT, _LOCK_ROW, _EXCHANGE), **given, **step)


def carry_over(new_tasks: Mapping[int, int]) -> None:
    """Give tasks that are retried by hand their checkpoints and progress. The keys are their last runs."""
    if not new_tasks:
        return
    sql = db.dialect()
    pairs = f"{sql.number_rows('run, task', [*new_tasks.items()])} JOIN {RUNS} AS old ON old.id = given.run"
    copying = f"""INSERT INTO {CHECKPOINTS} (task_id, name, value)
                  SELECT given.task, saved.name, saved.value
                  FROM {pairs} JOIN {CHECKPOINTS} AS saved ON saved.task_id = old.task_id"""
    showing = [
        f"""UPDATE {table} SET progress = reported.progress
            FROM (SELECT given.task, old.progress FROM {pairs} WHERE old.progress IS NOT NULL) AS reported
            WHERE {table}.id = reported.task"""
        for table in (TASKS, FUTURE)
    ]
    db.script((copying, *showing))


def forget_owned(kind: str, owner_ids: Sequence[int]) -> None:
    """Let the steps of these runs start over when they are resumed."""
    if owner_ids:
        owned = f"SELECT task_id FROM {RUNS} WHERE owner_id {db.among(owner_ids)} AND owner_kind = %(kind)s"
        db.query(f"DELETE FROM {CHECKPOINTS} WHERE task_id IN ({owned})", kind=kind)


@duties.every(SWEEP_SECONDS, if_any=[Checkpoint.objects.all()])
def remove_unneeded() -> None:
    """A task keeps its checkpoints while it is live, and while a failure of it may yet be retried."""
    spent = f"""
        SELECT task_id, name FROM {CHECKPOINTS} AS saved
        WHERE NOT EXISTS (SELECT 1 FROM {TASKS} WHERE id = saved.task_id)
          AND NOT EXISTS (SELECT 1 FROM {FUTURE} WHERE id = saved.task_id)
          AND NOT EXISTS (SELECT 1 FROM {RUNS} WHERE task_id = saved.task_id AND final
                                                 AND status <> 'succeeded' AND retried_as IS NULL)
        LIMIT {SWEEP_ROWS} {db.dialect().skip_locked}"""
    removing = f"DELETE FROM {CHECKPOINTS} WHERE (task_id, name) IN ({spent}) RETURNING 1"
    while len(db.query(removing)) == SWEEP_ROWS:
        pass
