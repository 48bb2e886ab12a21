"""Storing how attempts ended. Success, failure, timeout, crash, cancel and expiry all come through here.

`_write` is what settling does, and `settle` gives it a transaction. A worker has nobody to raise an error to,
so it calls that through `settle_with_retries`. An atomic task has `settle_in_task_transaction`.
"""

import logging
from functools import cache, partial

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from tasks_app.core.django_internals import savepoint_made_by_block
from tasks_app.core.halving import Halving
from tasks_app.engine.database import db, db_errors, prepared
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.enqueueing import future
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.gate import waking
from tasks_app.engine.settling.announcing import announce
from tasks_app.engine.settling.notifying import notify_owners
from tasks_app.engine.settling.offering import HandlerFailed
from tasks_app.engine.settling.recording import record_and_remove
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import WorkerTask
from tasks_app.models.tasks import claimed_with

logger = logging.getLogger("belfry")


def _write(ended: list[Outcome], opening: db.Statements, *, with_savepoints: bool) -> list[Outcome]:
    """`opening` sets the transaction up, and shares the round trip of its first statement."""
    if going_on := [outcome for outcome in ended if outcome.next_attempt]:
        db.script(opening)
        opening = ()
        _schedule_next_attempts(going_on)
    recorded = record_and_remove(ended, opening)
    if sends := [task for outcome in recorded for task in outcome.task.sends]:
        enqueue_all(sends)
    endings = [outcome for outcome in recorded if not outcome.next_attempt]
    notify_owners(endings, with_savepoints=with_savepoints)
    transaction.on_commit(partial(announce, recorded))
    return recorded


def _schedule_next_attempts(ended: list[Outcome]) -> None:
    next_attempts = {outcome.task.id: outcome.next_attempt for outcome in ended if outcome.next_attempt}
    for token, ids in task_locks.by_token(outcome.task for outcome in ended).items():
        future.copy_out({task_id: next_attempts[task_id] for task_id in ids}, token)
        if unrecorded := [task_id for task_id in ids if not next_attempts[task_id].writes_run]:
            WorkerTask.objects.filter(claimed_with(token), id__in=unrecorded, cancelled=False).delete()


def settle(ended: list[Outcome], *, with_savepoints: bool = False) -> list[Outcome]:
    """End attempts at different tasks in one transaction, and return those that went on record.

    The outcome of a task whose lock has been lost is refused, and changes nothing.

    Owners' handlers rarely raise, and with a savepoint around each, a workflow's steps would follow one
    another a quarter more slowly. So they get none at first, and if one does raise, we start over.
    """
    opening = () if db.in_transaction() else db.guard()
    try:
        with transaction.atomic():
            recorded = _write(ended, opening, with_savepoints=with_savepoints)
    except HandlerFailed:
        if with_savepoints:
            raise
        return settle(ended, with_savepoints=True)
    waking.release(ended)
    return recorded


def settle_with_retries(ended: list[Outcome]) -> None:
    """Settle through any outage, and keep an outcome that cannot be stored from harming the others."""
    # One task can be here twice: it was rescued while it ran, and this same process has claimed it again and
    # finished that attempt too. `settle` knows outcomes by their tasks' ids, and would mix the two up.
    if len({outcome.task.id for outcome in ended}) < len(ended):
        for outcome in ended:
            settle_with_retries([outcome])
        return
    parts = Halving(ended)
    for part in parts:
        try:
            db.retry_through_outages(partial(settle, part), can_shrink=len(part) > 1)
        except Exception as error:
            if db_errors.is_too_slow(error) and not db.in_transaction() and parts.split(part):
                continue
            if db_errors.is_transient(error):
                raise  # No fault of the outcome's: the caller has a transaction, or the process is stopping.
            if not parts.split(part):
                _settle_as_failure(part[0].task, error)


def _settle_as_failure(task: ClaimedTask, error: Exception) -> None:
    """Owners and observers cannot raise this far, so the cause is a value that the task gave."""
    logger.exception("The outcome of task %s cannot be stored.", task.id)
    task.output, task.exit_code = task.output if isinstance(task.output, str) else None, None
    task.sends, task.external_result = (), None  # They follow an outcome that is not the one on record.
    db.retry_through_outages(partial(settle, [outcomes.given_up(task, error)]))


def settle_in_task_transaction(outcome: Outcome) -> bool:
    """Settle in an atomic task's own transaction, and return whether the outcome went on record.

    The task may have changed its role or search path, so those are put right first. A plain `settle` would
    then do, but its savepoint has round trips of its own, and atomic tasks would drain a third more slowly.
    """
    opening = (
        *db.guard(),
        *db.dialect().restore_session(_clean_session()),
        f"SAVEPOINT {prepared.SAVEPOINT}",
    )
    recoverable = HandlerFailed, prepared.StatementDropped
    try:
        with savepoint_made_by_block(
            connections[DEFAULT_DB_ALIAS], prepared.SAVEPOINT, undone_by=recoverable
        ):
            recorded = _write([outcome], opening, with_savepoints=False)
    except recoverable:
        return bool(settle([outcome], with_savepoints=True))
    waking.release([outcome])
    return bool(recorded)


@cache
def _clean_session() -> str:
    """Return the settings of a session that no task has touched."""
    with engine_connection_as_default():
        return str(db.retry_through_outages(lambda: db.query(db.dialect().read_session))[0][0])
