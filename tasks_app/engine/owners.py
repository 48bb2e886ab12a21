"""How features follow their tasks, without the engine importing them.

A task's owner, and then every observer, hears of its final outcome in the transaction that settles it. An
ending that one of them cannot take now is stored and taken up later. The task's record is never changed.

Locks are taken in one order: an owner's row, then its tasks. Whoever holds a task first, as settling does,
takes the owner's row only if it is free. So a handler locks with `skip_locked`, and returns what is left.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import msgspec
from django.db import Error, transaction
from django.db.models import Model, QuerySet
from django.db.models.functions import Now
from msgspec.structs import asdict, replace

from tasks_app import signals
from tasks_app.core import features
from tasks_app.engine import bulk, db, db_errors, history, hooks, outcomes
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.connection import own_connection
from tasks_app.engine.encrypted_outcomes import public_error
from tasks_app.engine.outcomes import Outcome
from tasks_app.exceptions import BelfryError, MissingKey
from tasks_app.models import PendingEnding, RunStatus

# It returns the endings that it has left alone because somebody else holds their owner's row.
Handler = Callable[[list[Outcome]], list[Outcome] | None]
Reporter = Callable[[list[Outcome]], object]

PATIENCE_SECONDS = 0.1  # Long enough for a beat or another worker to be done with a row.
TAKE_UP_SECONDS = 1.0
TAKE_UP_ROWS = 1000
FAULTS_BEFORE_REPORT = 10  # With pauses that double, about four minutes.
LONGEST_PAUSE_SECONDS = 60

logger = logging.getLogger("belfry")

_handlers: dict[str, Handler] = {}  # By owner kind, or by an observer's name.
_observers: list[str] = []
_failable: set[str] = set()
_reporters: list[Reporter] = []
_at_hand: ContextVar[Sequence[Outcome]] = ContextVar("endings at hand", default=())


class Fault(Exception):
    """A handler has raised. Roll the transaction back, and do it again with `tell(carefully=True)`."""


class _Left(NamedTuple):
    """An ending that was not taken: for a fault, or else because it has to wait."""

    outcome: Outcome
    fault: Exception | None = None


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


def handler(kind: str, *, can_fail: bool = False) -> Callable[[Handler], Handler]:
    """Register what follows the tasks with an owner of this kind. It gets each owner's endings in order.

    An owner that `can_fail`, as a run can, is finally given a failure in the place of an ending that it
    keeps raising on. Any other is offered that ending for ever.
    """

    def register(function: Handler) -> Handler:
        _handlers[kind] = function
        if can_fail:
            _failable.add(kind)
        return function

    return register


def observer(name: str, *, last: bool = False) -> Callable[[Handler], Handler]:
    """Register what sees all final outcomes, on the hot path. It sees a success only once its owner has.

    One that takes a lock for which other workers wait comes `last`, just before the commit.
    """

    def register(function: Handler) -> Handler:
        _observers.insert(len(_observers) if last else 0, recipient := f"observer of {name}")
        _handlers[recipient] = function
        return function

    return register


def reporter(function: Reporter) -> Reporter:
    """Register what tells people of an ending that cannot be handled. It gets a failure that says why."""
    _reporters.append(function)
    return function


def tell(final: list[Outcome], *, carefully: bool = False) -> None:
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
            left = [_Left(ending) for ending in owned[kind]]
            transaction.on_commit(partial(_take_up_soon, kind, owned[kind]))
        else:
            left = _offer_patiently(kind, owned[kind], carefully)
        if left:
            _store(kind, left)
            later = {outcome.task.id for outcome, _ in left if outcome.status is RunStatus.SUCCEEDED}
            final = [outcome for outcome in final if outcome.task.id not in later]
    _tell_observers(final, carefully)


def _must_wait_for_commit(kind: str, endings: list[Outcome]) -> bool:
    """A run's next step passes through users' middleware, on which no outcome may depend.

    The cancel of a task that has not started is settled by whoever cancels, who may wait for the middleware.
    """
    return (
        bool(hooks.users_around_enqueue)
        and kind in _failable
        and any(each.started or each.status is not RunStatus.CANCELLED for each in endings)
    )


def _take_up_soon(kind: str, endings: list[Outcome]) -> None:
    """If this fails, or the receivers' thread is busy, upkeep takes them up within a second."""

    def take_them_up() -> None:
        try:
            with nullcontext() if db.in_transaction() else own_connection(for_task=True):
                take_up(kind, [ending.task.owner_id or 0 for ending in endings])
        except Error as error:
            logger.warning("The next steps of a %s will be enqueued later: %s", kind, error)

    if hand_over := signals.sending.hand_over:
        hand_over(take_them_up)
    else:
        take_them_up()


def at_hand() -> Sequence[Outcome]:
    """The endings that a handler is acting on, if it is one that asks."""
    return _at_hand.get()


def held(model: type[Model], wanted: Iterable[int], locked: Container[int]) -> set[int]:
    """Of the rows that a handler could not lock, return those that somebody holds. The rest are gone."""
    missing = [pk for pk in wanted if pk and pk not in locked]
    return {*model._base_manager.filter(pk__in=missing).values_list("pk", flat=True)} if missing else set()


def patience() -> Iterator[None]:
    """Yield at once, and then again and again for as long as a worker may try for an owner's row."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    yield
    while time.monotonic() < deadline:
        time.sleep(0.002)
        yield


def pending(task_ids: Sequence[int]) -> set[int]:
    """Those of the tasks that are over, but whose owners have yet to hear of that."""
    endings = PendingEnding.objects.filter(task_id__in=db.listed(task_ids)).exclude(recipient__in=_observers)
    return set(endings.values_list("task_id", flat=True)) if task_ids else set()


def take_up(kind: str | None = None, owner_ids: Sequence[int] = ()) -> int:
    """Offer stored endings again, all or those of some owners. Return how many were taken."""
    due = PendingEnding.objects.filter(retry_at__lte=Now()).order_by("id")
    if kind:
        due = due.filter(recipient=kind, owner_id__in=db.listed(owner_ids))
    taken = last = 0
    while ids := list(due.filter(id__gt=last).values_list("id", flat=True)[:TAKE_UP_ROWS]):
        taken += _take_up(due.filter(id__in=db.listed(ids)))
        last = ids[-1]
    return taken


@hooks.every(TAKE_UP_SECONDS, if_any=[PendingEnding.objects.all()])
def _take_up_all() -> None:
    take_up()


def _tell_observers(final: list[Outcome], carefully: bool) -> None:
    for name in _observers if final else ():
        if left := _offer(name, final, carefully):
            _store(name, left)


def _offer_patiently(kind: str, endings: list[Outcome], carefully: bool) -> list[_Left]:
    left = []
    if waiting := _first_stored(kind, {ending.task.owner_id for ending in endings}):
        left = [_Left(ending) for ending in endings if ending.task.owner_id in waiting]
        endings = [ending for ending in endings if ending.task.owner_id not in waiting]
    for _ in patience():
        refused = _offer(kind, endings, carefully) if endings else []
        if not refused or any(fault for _, fault in refused):
            break
        endings = [ending for ending, _ in refused]
    return left + refused


def _offer(recipient: str, endings: list[Outcome], carefully: bool = True) -> list[_Left]:
    """Return what is not taken. A set that raises is halved until the ending at fault stands alone."""
    if recipient not in _handlers:  # During a rolling deploy, another worker may know it.
        return [_Left(ending, LookupError(f"No worker knows a {recipient!r}.")) for ending in endings]
    outer = _at_hand.set(endings)
    try:
        with transaction.atomic() if carefully else nullcontext():
            return [_Left(ending) for ending in _handlers[recipient](endings) or ()]
    except Exception as fault:
        if not carefully:
            raise Fault from fault
        if transaction.get_rollback():
            raise  # The connection is lost, and the transaction with it.
        if len(endings) == 1 or db_errors.is_transient(fault):
            logger.exception("The %s cannot take the ending of task %s yet.", recipient, endings[0].task.id)
            return [_Left(ending, fault) for ending in endings]
    finally:
        _at_hand.reset(outer)
    middle = len(endings) // 2
    left = _offer(recipient, endings[:middle])
    waiting = {_owner(recipient, ending) for ending, _ in left} - {None}
    left += [_Left(ending) for ending in endings[middle:] if _owner(recipient, ending) in waiting]
    rest = [ending for ending in endings[middle:] if _owner(recipient, ending) not in waiting]
    return left + _offer(recipient, rest) if rest else left


def _owner(recipient: str, ending: Outcome) -> int | None:
    """Whose endings must stay in order, if anybody's."""
    return (ending.task.owner_id or None) if recipient == ending.task.owner_kind else None


def _first_stored(
    recipient: str, owners: Collection[int | None], besides: Collection[int] = ()
) -> dict[int | None, int]:
    """Return the id of the oldest stored ending of each of the owners that has one."""
    if not (ids := [owner for owner in owners if owner]):
        return {}
    among, parameters = bulk.among("owners", ids)
    statement = f"""SELECT owner_id, min(id) FROM {PendingEnding._meta.db_table}
                    WHERE recipient = %(recipient)s AND owner_id {among}
                    AND NOT id {db.among(besides)} GROUP BY owner_id"""
    return dict(db.script(db.dialect().by_index(db.Recurring(statement)), recipient=recipient, **parameters))


def _store(recipient: str, left: list[_Left]) -> None:
    rows = [
        {"owner_id": _owner(recipient, each), "task_id": each.task.id, "outcome": _encode(recipient, each)}
        for each, _ in left
    ]
    bulk.insert_rows(PendingEnding, [{"recipient": recipient, **row} for row in rows])


def _encode(recipient: str, outcome: Outcome) -> str:
    stored = _Stored(*(getattr(outcome, name) for name in _Stored.__struct_fields__))
    task = outcome.task
    output = task.stored_output() or None
    code = task.exit_code if type(task.exit_code) is int else None  # Whatever the task made of it.
    stored.task = replace(task, sends=(), logged=None, reported=None, output=output, exit_code=code)
    if recipient not in _failable:  # Such an owner may take a success for a failure, and pass its message on.
        data, headers = history.kept_of(outcome)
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


def _take_up(chosen: QuerySet[PendingEnding]) -> int:
    with db.transaction():
        by_recipient = defaultdict(list)
        for row in chosen.select_for_update(skip_locked=True):
            by_recipient[row.recipient].append(row)
        return sum(_offer_again(recipient, rows) for recipient, rows in sorted(by_recipient.items()))


def _offer_again(recipient: str, rows: list[PendingEnding]) -> int:
    readable = {row: outcome for row in rows if (outcome := _read(row))}
    first = _first_stored(recipient, {row.owner_id for row in readable}, besides=[row.pk for row in readable])
    if not (in_turn := {row.task_id: row for row in readable if row.pk <= first.get(row.owner_id, row.pk)}):
        return 0
    taken = {task_id: readable[row] for task_id, row in in_turn.items()}
    for outcome, fault in _offer(recipient, [*taken.values()]):
        if not (fault and _after_fault(in_turn[outcome.task.id], outcome, fault)):
            del taken[outcome.task.id]
    PendingEnding.objects.filter(pk__in=db.listed([in_turn[task_id].pk for task_id in taken])).delete()
    if recipient not in _observers:
        _tell_observers([each for each in taken.values() if each.status is RunStatus.SUCCEEDED], True)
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
        if row.recipient in _failable and not (lacks_key or db_errors.is_transient(fault)):
            is_done = not _offer(row.recipient, [failure])
        row.reported = row.reported or _report(failure)
    _put_off(row)
    return is_done


def _report(failure: Outcome) -> bool:
    logger.error("Task %s #%s: %s", failure.task.type, failure.task.id, failure.error)
    try:
        with transaction.atomic():
            for report in _reporters:
                report([failure])
    except Exception:
        if transaction.get_rollback():
            raise
        logger.exception("Cannot report that.")
        return False
    return True
