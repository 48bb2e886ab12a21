"""How attempts end. Success, failure, timeout, crash, cancel and unknown type all come through here."""

import logging
from collections import defaultdict
from functools import cache, lru_cache, partial

from django.db import DEFAULT_DB_ALIAS, connections, transaction

from tasks_app import signals
from tasks_app.core import codec, encryption, features, keeping, masking, progress
from tasks_app.core.django_internals import savepoint_made_by_block
from tasks_app.engine import hooks
from tasks_app.engine.database import bulk, db, db_errors, prepared
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.database.dialects import TOKEN
from tasks_app.engine.enqueueing import future
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.gate import waking
from tasks_app.engine.settling import history, owners
from tasks_app.engine.settling.owners import Undelivered, failable_kinds, lock_attempts, offer
from tasks_app.engine.settling.pending_endings import _take_up_soon, notify_observers, oldest_stored, store
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import MissingKey
from tasks_app.models import RunStatus, WorkerTask
from tasks_app.models.runs import FAILURES, UNREPEATABLE
from tasks_app.models.tasks import held_with

FAILURE_LINE = "Task %s #%s failed: %s"

logger = logging.getLogger("belfry")


def settle(ended: list[Outcome]) -> list[Outcome]:
    """End attempts at different tasks in one transaction, and return those that went on record.

    The outcome of a task whose lock has been lost is refused, and changes nothing.
    """
    try:
        return _settle(ended, carefully=False)
    except owners.HandlerFailed:
        return _settle(ended, carefully=True)


def _settle(ended: list[Outcome], *, carefully: bool) -> list[Outcome]:
    opening = () if db.in_transaction() else db.guard()
    with transaction.atomic():
        recorded = _store(ended, opening, carefully=carefully)
    waking.release(ended)
    return recorded


def settle_in_task_transaction(outcome: Outcome) -> bool:
    """Settle in an atomic task's own transaction, with its session put right. Return whether it counts."""
    opening = (
        *db.guard(),
        *db.dialect().restore_session(_engines_session()),
        f"SAVEPOINT {prepared.SAVEPOINT}",
    )
    mishaps = owners.HandlerFailed, prepared.StatementDropped
    try:
        with savepoint_made_by_block(connections[DEFAULT_DB_ALIAS], prepared.SAVEPOINT, undone_by=mishaps):
            recorded = _store([outcome], opening, carefully=False)
    except mishaps:
        return bool(_settle([outcome], carefully=True))
    waking.release([outcome])
    return bool(recorded)


def _store(ended: list[Outcome], opening: db.Statements, *, carefully: bool) -> list[Outcome]:
    """`opening` begins the transaction, and goes with the first statement."""
    if going_on := [outcome for outcome in ended if outcome.next_attempt]:
        db.script(opening)
        opening = ()
        _schedule_next_attempts(going_on)
    recorded = _record_and_remove(ended, opening)
    if sends := [task for outcome in recorded for task in outcome.task.sends]:
        enqueue_all(sends)
    notify_owners([outcome for outcome in recorded if not outcome.next_attempt], carefully=carefully)
    transaction.on_commit(partial(_announce, recorded))
    return recorded


@cache
def _engines_session() -> str:
    with engine_connection_as_default():
        return str(db.retry_through_outages(lambda: db.query(db.dialect().read_session))[0][0])


def settle_with_retries(ended: list[Outcome]) -> None:
    """Settle through any outage, and keep an outcome that cannot be stored from harming the others."""
    if len({outcome.task.id for outcome in ended}) < len(ended):  # One has lost its lock and come again.
        return _settle_singly(ended)
    try:
        if ended:
            db.retry_through_outages(lambda: settle(ended), can_shrink=len(ended) > 1)
    except Exception as error:
        if db_errors.is_too_slow(error) and len(ended) > 1 and not db.in_transaction():
            settle_with_retries(ended[: len(ended) // 2])
            return settle_with_retries(ended[len(ended) // 2 :])
        if db_errors.is_transient(error):
            raise  # No fault of the outcome's: the caller has a transaction, or the process is stopping.
        if len(ended) > 1:
            return _settle_singly(ended)
        # Owners and observers cannot raise this far, so it is a value that the task gave.
        task = ended[0].task
        logger.exception("The outcome of task %s cannot be stored.", task.id)
        task.output, task.exit_code = task.output if isinstance(task.output, str) else None, None
        task.sends, task.external_result = (), None  # They follow an outcome that is not the one on record.
        db.retry_through_outages(partial(settle, [outcomes.given_up(task, error)]))


def _settle_singly(ended: list[Outcome]) -> None:
    for outcome in ended:
        settle_with_retries([outcome])


def _schedule_next_attempts(ended: list[Outcome]) -> None:
    next_attempts = {outcome.task.id: outcome.next_attempt for outcome in ended if outcome.next_attempt}
    for token, ids in task_locks.by_token(outcome.task for outcome in ended).items():
        future.copy_out({task_id: next_attempts[task_id] for task_id in ids}, token)
        if unrecorded := [task_id for task_id in ids if not next_attempts[task_id].on_record]:
            WorkerTask.objects.filter(held_with(token), id__in=unrecorded, cancelled=False).delete()


def _record_and_remove(ended: list[Outcome], opening: db.Statements) -> list[Outcome]:
    ids = [outcome.task.id for outcome in ended]
    kept = history.trimmed_calls(ended)
    given, parameters = bulk.select_values(
        {
            "id": ("bigint", ids),
            "token": ("bigint", [outcome.task.token for outcome in ended]),
            "status": ("text", [outcome.status for outcome in ended]),
            "final": ("boolean", [not outcome.next_attempt for outcome in ended]),
            "started": ("float8", [outcome.started for outcome in ended]),
            "duration": ("float8", [outcome.duration for outcome in ended]),
            "result": ("text", [outcome.result for outcome in ended]),
            "error": ("text", [outcome.error for outcome in ended]),
            "traceback": ("text", [outcome.traceback for outcome in ended]),
            "output": ("text", [e.task.output and e.task.stored_output() for e in ended]),
            "log": ("text", [e.task.logged and e.task.logged.text() for e in ended]),
            "progress": ("text", [e.task.reported and progress.as_stored(*e.task.reported) for e in ended]),
            "exit_code": ("integer", [outcome.task.exit_code for outcome in ended]),
            "external_result": ("text", [outcome.task.external_result for outcome in ended]),
            "data": ("text", [each.data for each in kept]),
            "headers": ("text", [each.headers for each in kept]),
            "keep": ("float8", [_keep(e) if '"keep' in e.task.stored_options else None for e in ended]),
        }
    )
    if len({outcome.task.token for outcome in ended}) == 1:
        among, of_ids = bulk.among("ids", ids)
        recording, parameters = _recording_of_one_claim(given, among), parameters | of_ids
    else:
        recording = db.dialect().record_and_remove(
            given, task_locks.still_held([each.task for each in ended])
        )
    runs = db.script((*opening, *recording), **parameters)
    by_id = dict(zip(ids, ended, strict=True))
    recorded = []
    for task_id, run_id, was_cancelled in runs:
        outcome = by_id[task_id]
        outcome.run_id = run_id
        if was_cancelled:
            outcome.status, outcome.next_attempt = RunStatus.CANCELLED, None
        recorded.append(outcome)
    return recorded


def _keep(outcome: Outcome) -> float | None:
    options, succeeded = outcome.task.options, outcome.status in UNREPEATABLE
    return keeping.seconds_to_keep(options.keep, options.keep_failed, succeeded=succeeded)


@lru_cache(maxsize=256)
def _recording_of_one_claim(given: str, among: str) -> db.Statements:
    statements = db.dialect().record_and_remove(given, f"id {among} AND {TOKEN} = %(token)s")
    return db.dialect().by_index(*map(db.Preparable, statements))


def _announce(recorded: list[Outcome]) -> None:
    for announcer in hooks.after_settling:
        announcer(recorded)
    for outcome in recorded:
        task = outcome.task
        if outcome.error and outcome.status in FAILURES:
            if not task.failed_as_expected:
                _log_failure(outcome)
            signals.task_failed.send_robust(
                task.type,
                task_id=task.id,
                attempt=task.attempt,
                error=outcome.error,
                exception=outcome.exception,
                final=not outcome.next_attempt,
            )
        elif signals.task_succeeded.receivers and outcome.status is RunStatus.SUCCEEDED:
            result = outcome.result and _result_for_receivers(outcome)
            signals.task_succeeded.send_robust(
                task.type, task_id=task.id, attempt=task.attempt, result=result
            )
        outcome.exception = None  # Its frames hold the task's variables, and often this outcome.


def _result_for_receivers(outcome: Outcome) -> object:
    """A process that rescues a task may lack its key."""
    result = codec.decode(outcome.result or "null")
    try:
        return encryption.decrypt_value(result) if outcome.task.options.encrypt else result
    except MissingKey:
        return None


def _log_failure(outcome: Outcome) -> None:
    task = outcome.task
    if task.options.encrypt:
        logger.warning(FAILURE_LINE, task.type, task.id, outcome.error)
        return
    # A handler would write the exception out whole, with any secret that was masked or cut away.
    if outcome.exception is not None and masking.is_untouched(outcome.traceback):
        logger.warning(FAILURE_LINE, task.type, task.id, outcome.error, exc_info=outcome.exception)
    else:
        logger.warning(FAILURE_LINE, task.type, task.id, outcome.traceback or outcome.error)


def notify_owners(final: list[Outcome], *, carefully: bool = False) -> None:
    """Hand over final outcomes, in the transaction that settles them.

    Faults are rare and savepoints cost round trips, so a fault is contained only when told `carefully`.
    Otherwise it raises Fault.
    """
    features.load()
    owned = defaultdict(list)
    for outcome in final:
        if outcome.task.owner_kind:
            owned[outcome.task.owner_kind].append(outcome)
    for kind in sorted(owned):
        if _must_wait_for_commit(kind, owned[kind]):
            left = [Undelivered(ending) for ending in owned[kind]]
            transaction.on_commit(partial(_take_up_soon, kind, owned[kind]))
        else:
            left = _offer_patiently(kind, owned[kind], carefully)
        if left:
            store(kind, left)
            later = {outcome.task.id for outcome, _ in left if outcome.status is RunStatus.SUCCEEDED}
            final = [outcome for outcome in final if outcome.task.id not in later]
    notify_observers(final, carefully)


def _must_wait_for_commit(kind: str, endings: list[Outcome]) -> bool:
    """A run's next step passes through users' middleware, on which no outcome may depend.

    The cancel of a task that has not started is settled by whoever cancels, who may wait for the middleware.
    """
    return (
        bool(hooks.users_around_enqueue)
        and kind in failable_kinds
        and any(each.started or each.status is not RunStatus.CANCELLED for each in endings)
    )


def _offer_patiently(kind: str, endings: list[Outcome], carefully: bool) -> list[Undelivered]:
    left = []
    if waiting := oldest_stored(kind, {ending.task.owner_id for ending in endings}):
        left = [Undelivered(ending) for ending in endings if ending.task.owner_id in waiting]
        endings = [ending for ending in endings if ending.task.owner_id not in waiting]
    for _ in lock_attempts():
        refused = offer(kind, endings, carefully) if endings else []
        if not refused or any(fault for _, fault in refused):
            break
        endings = [ending for ending, _ in refused]
    return left + refused
