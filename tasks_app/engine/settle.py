"""The one ending. Success, failure, timeout, crash, cancel and unknown type all come through here."""

import logging
from collections import defaultdict
from functools import partial

from django.db import transaction

from tasks_app import signals
from tasks_app.core import codec
from tasks_app.engine import bulk, db, events, future, hooks, limits, outcomes
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.outcomes import Outcome
from tasks_app.models import RunStatus, WorkerTask
from tasks_app.models.runs import FAILURES

logger = logging.getLogger("belfry")


def settle(endings: list[Outcome], *, tell_owners: bool = True, tell_observers: bool = True) -> list[Outcome]:
    """End attempts that share a claim, in one transaction, and return those that went on record.

    The outcome of a task whose lock has been lost is refused, and changes nothing.
    """
    token = endings[0].task.token
    with db.transaction():
        if sequels := {ending.task.id: ending.sequel for ending in endings if ending.sequel}:
            future.copy_out(sequels, token)
            unrecorded = [task_id for task_id, sequel in sequels.items() if not sequel.on_record]
            WorkerTask.objects.filter(id__in=unrecorded, lock_token=token, cancelled=False).delete()
        recorded = _record_and_remove(endings, token)
        if keys := {ending.task.limit_key for ending in endings if ending.task.limit_key}:
            limits.free_places(keys)
        final = [ending for ending in recorded if not ending.sequel]
        if tell_owners:
            _tell_owners(final)
        if tell_observers and final:
            for observer in hooks.observers:
                observer(final)
        transaction.on_commit(partial(_announce, recorded))
    return recorded


def settle_surely(endings: list[Outcome]) -> None:
    """Settle through any outage, and keep an outcome that cannot be settled from harming the others."""
    if endings and (error := _try_to_settle(endings)):
        if len(endings) > 1:
            for ending in endings:
                settle_surely([ending])
            return
        logger.error("Task %s could not be settled.", endings[0].task.id, exc_info=error)
        _settle_as_failure(endings[0].task, error)


def _settle_as_failure(task: ClaimedTask, error: Exception) -> None:
    """Leave out, one after another, each part that may be at fault."""
    failure = [outcomes.given_up(task, error)]
    if not _try_to_settle(failure):
        return
    if not isinstance(task.output, str):
        task.output = None
    task.exit_code = None
    if _try_to_settle(failure) and _try_to_settle(failure, tell_owners=False):
        db.persistently(lambda: settle(failure, tell_owners=False, tell_observers=False))


def _try_to_settle(endings: list[Outcome], *, tell_owners: bool = True) -> Exception | None:
    try:
        db.persistently(lambda: settle(endings, tell_owners=tell_owners))
    except db.OUTAGES:
        raise  # Only inside a caller's transaction, and no fault of the outcome's.
    except Exception as error:
        return error
    return None


def _record_and_remove(endings: list[Outcome], token: int) -> list[Outcome]:
    ids = [ending.task.id for ending in endings]
    given, parameters = bulk.select_values(
        {
            "id": ("bigint", ids),
            "status": ("text", [ending.status for ending in endings]),
            "final": ("boolean", [not ending.sequel for ending in endings]),
            "started": ("float8", [ending.started for ending in endings]),
            "duration": ("float8", [ending.duration for ending in endings]),
            "result": ("text", [ending.result for ending in endings]),
            "error": ("text", [ending.error for ending in endings]),
            "traceback": ("text", [ending.traceback for ending in endings]),
            "output": ("text", [e.task.output and codec.storable(e.task.output) for e in endings]),
            "exit_code": ("integer", [ending.task.exit_code for ending in endings]),
        }
    )
    runs = db.script(db.dialect().record_and_remove(given, db.among(ids)), token=token, **parameters)
    by_id = dict(zip(ids, endings, strict=True))
    recorded = []
    for task_id, run_id, was_cancelled in runs:
        ending = by_id[task_id]
        ending.run_id = run_id
        if was_cancelled:
            ending.status, ending.sequel = RunStatus.CANCELLED, None
        recorded.append(ending)
    return recorded


def _tell_owners(final: list[Outcome]) -> None:
    owned = defaultdict(list)
    for ending in final:
        if ending.task.owner_kind:
            owned[ending.task.owner_kind].append(ending)
    for kind in sorted(owned):
        hooks.owners[kind](owned[kind])


def _announce(recorded: list[Outcome]) -> None:
    events.ended(recorded)
    for ending in recorded:
        task = ending.task
        if ending.error and ending.status in FAILURES:
            logger.warning("Task %s #%s failed: %s", task.type, task.id, ending.traceback or ending.error)
            signals.task_failed.send_robust(
                task.type, task_id=task.id, attempt=task.attempt, error=ending.error, final=not ending.sequel
            )
        elif signals.task_succeeded.receivers and ending.status is RunStatus.SUCCEEDED:
            result = ending.result and codec.decode(ending.result)
            signals.task_succeeded.send_robust(
                task.type, task_id=task.id, attempt=task.attempt, result=result
            )
