"""Endings that are stored until their recipients can take them."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from datetime import timedelta

import msgspec
from django.db import Error, transaction
from django.db.models import QuerySet
from django.db.models.functions import Now
from msgspec.structs import asdict, replace

from tasks_app import signals
from tasks_app.engine import duties
from tasks_app.engine.database import bulk, db, db_errors
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.settling import history, owners
from tasks_app.engine.settling.offering import Undelivered, offer, ordered_by
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome, public_error
from tasks_app.exceptions import BelfryError, MissingKey
from tasks_app.models import PendingEnding, RunStatus

REDELIVER_SECONDS = 1.0
REDELIVER_ROWS = 1000
FAULTS_BEFORE_REPORT = 10  # With pauses that double, about four minutes.
LONGEST_PAUSE_SECONDS = 60

logger = logging.getLogger("belfry")


class _Stored(msgspec.Struct):
    """The JSON of a `PendingEnding`. Stored ones outlive a release, so a new field needs a default."""

    task: ClaimedTask
    status: RunStatus
    result: str | None = None
    error: str = ""
    traceback: str = ""
    started: float | None = None
    duration: float | None = None
    run_id: int | None = None


def redeliver_soon(kind: str, endings: list[Outcome]) -> None:
    """If this fails, or the receivers' thread is busy, upkeep redelivers them within a second."""

    def redeliver_them() -> None:
        try:
            with nullcontext() if db.in_transaction() else engine_connection_as_default(for_task=True):
                redeliver(kind, [ending.task.owner_id or 0 for ending in endings])
        except Error as error:
            logger.warning("The next steps of a %s will be enqueued later: %s", kind, error)

    if hand_over := signals.sending.hand_over:
        hand_over(redeliver_them)
    else:
        redeliver_them()


def undelivered(task_ids: Sequence[int]) -> set[int]:
    """Those of the tasks that are over, but whose owners have yet to hear of that."""
    endings = PendingEnding.objects.filter(task_id__in=db.id_list(task_ids)).exclude(
        recipient__in=owners.observers
    )
    return set(endings.values_list("task_id", flat=True)) if task_ids else set()


def redeliver(kind: str | None = None, owner_ids: Sequence[int] = ()) -> int:
    """Offer stored endings again, all or those of some owners. Return how many were taken."""
    due = PendingEnding.objects.filter(retry_at__lte=Now()).order_by("id")
    if kind:
        due = due.filter(recipient=kind, owner_id__in=db.id_list(owner_ids))
    taken = last = 0
    while ids := list(due.filter(id__gt=last).values_list("id", flat=True)[:REDELIVER_ROWS]):
        taken += _redeliver(due.filter(id__in=db.id_list(ids)))
        last = ids[-1]
    return taken


@duties.every(REDELIVER_SECONDS, if_any=[PendingEnding.objects.all()])
def _redeliver_all() -> None:
    redeliver()


def offer_to_observers(endings: list[Outcome], *, with_savepoints: bool = True) -> None:
    for name in owners.observers if endings else ():
        if left := offer(name, endings, with_savepoints=with_savepoints):
            store(name, left)


def oldest_stored(
    recipient: str, owner_ids: Collection[int | None], besides: Collection[int] = ()
) -> dict[int | None, int]:
    """Return the id of the oldest stored ending of each of the owners that has one."""
    if not (ids := [owner for owner in owner_ids if owner]):
        return {}
    among, parameters = bulk.among("owners", ids)
    statement = f"""SELECT owner_id, min(id) FROM {PendingEnding._meta.db_table}
                    WHERE recipient = %(recipient)s AND owner_id {among}
                    AND NOT id {db.among(besides)} GROUP BY owner_id"""
    return dict(db.script(db.dialect().by_index(db.Preparable(statement)), recipient=recipient, **parameters))


def store(recipient: str, left: list[Undelivered]) -> None:
    rows = [
        {
            "owner_id": ordered_by(recipient, each),
            "task_id": each.task.id,
            "outcome": _encode(recipient, each),
        }
        for each, _ in left
    ]
    bulk.insert_rows(PendingEnding, [{"recipient": recipient, **row} for row in rows])


def _encode(recipient: str, outcome: Outcome) -> str:
    stored = _Stored(*(getattr(outcome, name) for name in _Stored.__struct_fields__))
    task = outcome.task
    output = task.stored_output() or None
    code = task.exit_code if type(task.exit_code) is int else None  # Whatever the task made of it.
    stored.task = replace(
        task, sends=(), logged=None, reported=None, step_secrets=(), output=output, exit_code=code
    )
    # An owner that can fail may take a success for a failure, and then needs the real arguments.
    if recipient not in owners.failable_kinds:
        data, headers = history.trimmed_call(outcome)
        stored.task.data, stored.task.stored_headers = data or task.data, headers or task.stored_headers
    return msgspec.json.encode(stored).decode()


def _read(row: PendingEnding) -> Outcome | None:
    try:
        # Not strictly, since SQLite gives a number for `cancelled`.
        return Outcome(**asdict(msgspec.json.decode(row.outcome, type=_Stored, strict=False)))
    except msgspec.DecodeError:  # A worker of another release may be able to.
        logger.exception("%s cannot be read.", row)
        _put_off(row)
        return None


def _put_off(row: PendingEnding) -> None:
    row.retry_at = db.now() + timedelta(seconds=min(2**row.faults, LONGEST_PAUSE_SECONDS))
    row.faults += 1
    row.save(update_fields=["retry_at", "faults", "reported"])


def _redeliver(chosen: QuerySet[PendingEnding]) -> int:
    with db.transaction():
        by_recipient = defaultdict(list)
        for row in chosen.select_for_update(skip_locked=True):
            by_recipient[row.recipient].append(row)
        return sum(_offer_again(recipient, rows) for recipient, rows in sorted(by_recipient.items()))


def _offer_again(recipient: str, rows: list[PendingEnding]) -> int:
    readable = {row: outcome for row in rows if (outcome := _read(row))}
    # An owner may have an older ending that we lack, because it is put off or another worker has locked it.
    # Those of ours that are younger have to wait for that one.
    first = oldest_stored(recipient, {row.owner_id for row in readable}, besides=[row.pk for row in readable])
    if not (in_turn := {row.task_id: row for row in readable if row.pk <= first.get(row.owner_id, row.pk)}):
        return 0
    taken = {task_id: readable[row] for task_id, row in in_turn.items()}
    for outcome, fault in offer(recipient, [*taken.values()]):
        if not (fault and _after_fault(in_turn[outcome.task.id], outcome, fault)):
            del taken[outcome.task.id]
    PendingEnding.objects.filter(pk__in=db.id_list([in_turn[task_id].pk for task_id in taken])).delete()
    if recipient not in owners.observers:
        offer_to_observers([each for each in taken.values() if each.status is RunStatus.SUCCEEDED])
    return len(taken)


def _after_fault(row: PendingEnding, outcome: Outcome, fault: Exception) -> bool:
    """Put the ending off, and report it if that has gone on too long. Return whether it is done with."""
    is_done = False
    # Belfry's own errors name bad input, which no further try will mend.
    # But another process may have the key that this one lacks.
    lacks_key = isinstance(fault, MissingKey)
    if row.faults + 1 >= FAULTS_BEFORE_REPORT or (isinstance(fault, BelfryError) and not lacks_key):
        is_hidden = outcome.task.options.encrypt and not lacks_key
        cause = outcomes.given_up(outcome.task, public_error(fault) if is_hidden else fault)
        text = f"Its outcome is {outcome.status}, but the {row.recipient} cannot take it: {cause.error}"
        failure = replace(
            outcome, status=RunStatus.FAILED, result=None, error=text, traceback=cause.traceback
        )
        if row.recipient in owners.failable_kinds and not (lacks_key or db_errors.is_transient(fault)):
            is_done = not offer(row.recipient, [failure])
        row.reported = row.reported or _report(failure)
    _put_off(row)
    return is_done


def _report(failure: Outcome) -> bool:
    logger.error("Task %s #%s: %s", failure.task.type, failure.task.id, failure.error)
    try:
        with transaction.atomic():
            for report in owners.reporters:
                report([failure])
    except Exception:
        if transaction.get_rollback():
            raise
        logger.exception("Cannot report that.")
        return False
    return True
