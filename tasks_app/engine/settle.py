"""The one ending. Success, failure, timeout, crash, cancel and unknown type all come through here."""

import logging
from functools import cache, partial

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from tasks_app import signals
from tasks_app.core import codec, masking, progress
from tasks_app.core.django_internals import savepoint_made_by_block
from tasks_app.engine import bulk, claimed, db, future, hooks, outcomes, owners, prepared
from tasks_app.engine.connection import own_connection
from tasks_app.engine.dialects import TOKEN
from tasks_app.engine.enqueue import enqueue_all
from tasks_app.engine.gate import waking
from tasks_app.engine.outcomes import Outcome
from tasks_app.models import RunStatus, WorkerTask
from tasks_app.models.runs import FAILURES
from tasks_app.models.tasks import held_with

FAILURE_LINE = "Task %s #%s failed: %s"

logger = logging.getLogger("belfry")


def settle(endings: list[Outcome]) -> list[Outcome]:
    """End attempts at different tasks in one transaction, and return those that went on record.

    The outcome of a task whose lock has been lost is refused, and changes nothing.
    """
    try:
        return _settle(endings, carefully=False)
    except owners.Fault:
        return _settle(endings, carefully=True)


def _settle(endings: list[Outcome], *, carefully: bool) -> list[Outcome]:
    opening = () if db.in_transaction() else db.guard()
    with transaction.atomic():
        recorded = _store(endings, opening, carefully=carefully)
    waking.release(endings)
    return recorded


def settle_with_task(outcome: Outcome) -> bool:
    """Settle in an atomic task's own transaction, with its session put right. Return whether it counts."""
    opening = (
        *db.guard(),
        *db.dialect().restore_session(_engines_session()),
        f"SAVEPOINT {prepared.SAVEPOINT}",
    )
    mishaps = owners.Fault, prepared.Vanished
    try:
        with savepoint_made_by_block(connections[DEFAULT_DB_ALIAS], prepared.SAVEPOINT, undone_by=mishaps):
            recorded = _store([outcome], opening, carefully=False)
    except mishaps:
        return bool(_settle([outcome], carefully=True))
    waking.release([outcome])
    return bool(recorded)


def _store(endings: list[Outcome], opening: db.Statements, *, carefully: bool) -> list[Outcome]:
    """`opening` begins the transaction, and goes with the first statement."""
    if going_on := [ending for ending in endings if ending.next_attempt]:
        db.script(opening)
        opening = ()
        _schedule_next_attempts(going_on)
    recorded = _record_and_remove(endings, opening)
    if sends := [task for ending in recorded for task in ending.task.sends]:
        enqueue_all(sends)
    owners.tell([ending for ending in recorded if not ending.next_attempt], carefully=carefully)
    transaction.on_commit(partial(_announce, recorded))
    return recorded


@cache
def _engines_session() -> str:
    with own_connection():
        return str(db.persistently(lambda: db.query(db.dialect().read_session))[0][0])


def settle_surely(endings: list[Outcome]) -> None:
    """Settle through any outage, and keep an outcome that cannot be stored from harming the others."""
    if len({ending.task.id for ending in endings}) < len(endings):  # One has lost its lock and come again.
        return _settle_singly(endings)
    try:
        if endings:
            db.persistently(lambda: settle(endings))
    except db.OUTAGES:
        raise  # Only inside a caller's transaction, and no fault of the outcome's.
    except Exception as error:
        if len(endings) > 1:
            return _settle_singly(endings)
        # Owners and observers cannot raise this far, so it is a value that the task gave.
        task = endings[0].task
        logger.exception("The outcome of task %s cannot be stored.", task.id)
        task.output, task.exit_code = task.output if isinstance(task.output, str) else None, None
        task.sends, task.external_result = (), None  # They follow an ending that is not the one on record.
        db.persistently(partial(settle, [outcomes.given_up(task, error)]))


def _settle_singly(endings: list[Outcome]) -> None:
    for ending in endings:
        settle_surely([ending])


def _schedule_next_attempts(endings: list[Outcome]) -> None:
    next_attempts = {ending.task.id: ending.next_attempt for ending in endings if ending.next_attempt}
    for token, ids in claimed.by_token(ending.task for ending in endings).items():
        future.copy_out({task_id: next_attempts[task_id] for task_id in ids}, token)
        if unrecorded := [task_id for task_id in ids if not next_attempts[task_id].on_record]:
            WorkerTask.objects.filter(held_with(token), id__in=unrecorded, cancelled=False).delete()


def _record_and_remove(endings: list[Outcome], opening: db.Statements) -> list[Outcome]:
    ids = [ending.task.id for ending in endings]
    given, parameters = bulk.select_values(
        {
            "id": ("bigint", ids),
            "token": ("bigint", [ending.task.token for ending in endings]),
            "status": ("text", [ending.status for ending in endings]),
            "final": ("boolean", [not ending.next_attempt for ending in endings]),
            "started": ("float8", [ending.started for ending in endings]),
            "duration": ("float8", [ending.duration for ending in endings]),
            "result": ("text", [ending.result for ending in endings]),
            "error": ("text", [ending.error for ending in endings]),
            "traceback": ("text", [ending.traceback for ending in endings]),
            "output": ("text", [e.task.output and codec.storable(e.task.output) for e in endings]),
            "log": ("text", [e.task.logged and e.task.logged.text() for e in endings]),
            "progress": ("text", [e.task.reported and progress.as_stored(*e.task.reported) for e in endings]),
            "exit_code": ("integer", [ending.task.exit_code for ending in endings]),
            "external_result": ("text", [ending.task.external_result for ending in endings]),
        }
    )
    if len(endings) == 1:
        recording = _recording_one(given)
    else:
        recording = db.dialect().record_and_remove(given, claimed.still_held([each.task for each in endings]))
    runs = db.script((*opening, *recording), **parameters)
    by_id = dict(zip(ids, endings, strict=True))
    recorded = []
    for task_id, run_id, was_cancelled in runs:
        ending = by_id[task_id]
        ending.run_id = run_id
        if was_cancelled:
            ending.status, ending.next_attempt = RunStatus.CANCELLED, None
        recorded.append(ending)
    return recorded


@cache
def _recording_one(given: str) -> db.Statements:
    statements = db.dialect().record_and_remove(given, f"id = %(id)s AND {TOKEN} = %(token)s")
    return db.dialect().by_index(*map(db.Recurring, statements))


def _announce(recorded: list[Outcome]) -> None:
    for announcer in hooks.announcers:
        announcer(recorded)
    for ending in recorded:
        task = ending.task
        if ending.error and ending.status in FAILURES:
            _log_failure(ending)
            signals.task_failed.send_robust(
                task.type,
                task_id=task.id,
                attempt=task.attempt,
                error=ending.error,
                exception=ending.exception,
                final=not ending.next_attempt,
            )
        elif signals.task_succeeded.receivers and ending.status is RunStatus.SUCCEEDED:
            result = ending.result and codec.decode(ending.result)
            signals.task_succeeded.send_robust(
                task.type, task_id=task.id, attempt=task.attempt, result=result
            )
        ending.exception = None  # Its frames hold the task's variables, and often this outcome.


def _log_failure(ending: Outcome) -> None:
    task = ending.task
    # A handler would write the exception out whole, with any secret that was masked or cut away.
    if ending.exception is not None and masking.is_untouched(ending.traceback):
        logger.warning(FAILURE_LINE, task.type, task.id, ending.error, exc_info=ending.exception)
    else:
        logger.warning(FAILURE_LINE, task.type, task.id, ending.traceback or ending.error)
