"""How features follow their tasks, without the engine importing them.

A task's owner, and then every observer, hears of its final outcome in the transaction that settles it. An
ending that one of them cannot take now is stored and taken up later. The task's record is never changed.

Locks are taken in one order: an owner's row, then its tasks. Whoever holds a task first, as settling does,
takes the owner's row only if it is free. So a handler locks with `skip_locked`, and returns what is left.
"""

import logging
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import NamedTuple

from django.db import transaction
from django.db.models import Model

from tasks_app.engine.database import db_errors
from tasks_app.engine.tasks.outcomes import Outcome

# It returns the endings that it has left alone because somebody else holds their owner's row.
Handler = Callable[[list[Outcome]], list[Outcome] | None]
Reporter = Callable[[list[Outcome]], object]

PATIENCE_SECONDS = 0.1  # Long enough for a beat or another worker to be done with a row.

logger = logging.getLogger("belfry")

handlers: dict[str, Handler] = {}  # By owner kind, or by an observer's name.
observers: list[str] = []
failable_kinds: set[str] = set()
reporters: list[Reporter] = []
_at_hand: ContextVar[Sequence[Outcome]] = ContextVar("endings at hand", default=())


class HandlerFailed(Exception):
    """A handler has raised. Roll the transaction back, and do it again with `tell(carefully=True)`."""


class Undelivered(NamedTuple):
    """An ending that was not taken: for a fault, or else because it has to wait."""

    outcome: Outcome
    fault: Exception | None = None


def handler(kind: str, *, can_fail: bool = False) -> Callable[[Handler], Handler]:
    """Register what follows the tasks with an owner of this kind. It gets each owner's endings in order.

    An owner that `can_fail`, as a run can, is finally given a failure in the place of an ending that it
    keeps raising on. Any other is offered that ending for ever.
    """

    def register(function: Handler) -> Handler:
        handlers[kind] = function
        if can_fail:
            failable_kinds.add(kind)
        return function

    return register


def observer(name: str, *, last: bool = False) -> Callable[[Handler], Handler]:
    """Register what sees all final outcomes, on the hot path. It sees a success only once its owner has.

    One that takes a lock for which other workers wait comes `last`, just before the commit.
    """

    def register(function: Handler) -> Handler:
        observers.insert(len(observers) if last else 0, recipient := f"observer of {name}")
        handlers[recipient] = function
        return function

    return register


def reporter(function: Reporter) -> Reporter:
    """Register what tells people of an ending that cannot be handled. It gets a failure that says why."""
    reporters.append(function)
    return function


def current_endings() -> Sequence[Outcome]:
    """The endings that a handler is acting on, if it is one that asks."""
    return _at_hand.get()


def locked_elsewhere(model: type[Model], wanted: Iterable[int], locked: Container[int]) -> set[int]:
    """Of the rows that a handler could not lock, return those that somebody holds. The rest are gone."""
    missing = [pk for pk in wanted if pk and pk not in locked]
    return {*model._base_manager.filter(pk__in=missing).values_list("pk", flat=True)} if missing else set()


def lock_attempts() -> Iterator[None]:
    """Yield at once, and then again and again for as long as a worker may try for an owner's row."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    yield
    while time.monotonic() < deadline:
        time.sleep(0.002)
        yield


def offer(recipient: str, endings: list[Outcome], carefully: bool = True) -> list[Undelivered]:
    """Return what is not taken. A set that raises is halved until the ending at fault stands alone."""
    if recipient not in handlers:  # During a rolling deploy, another worker may know it.
        return [Undelivered(ending, LookupError(f"No worker knows a {recipient!r}.")) for ending in endings]
    outer = _at_hand.set(endings)
    try:
        with transaction.atomic() if carefully else nullcontext():
            return [Undelivered(ending) for ending in handlers[recipient](endings) or ()]
    except Exception as fault:
        if not carefully:
            raise HandlerFailed from fault
        if transaction.get_rollback():
            raise  # The connection is lost, and the transaction with it.
        if len(endings) == 1 or db_errors.is_transient(fault):
            logger.exception("The %s cannot take the ending of task %s yet.", recipient, endings[0].task.id)
            return [Undelivered(ending, fault) for ending in endings]
    finally:
        _at_hand.reset(outer)
    middle = len(endings) // 2
    left = offer(recipient, endings[:middle])
    waiting = {ordered_by(recipient, ending) for ending, _ in left} - {None}
    left += [Undelivered(ending) for ending in endings[middle:] if ordered_by(recipient, ending) in waiting]
    rest = [ending for ending in endings[middle:] if ordered_by(recipient, ending) not in waiting]
    return left + offer(recipient, rest) if rest else left


def ordered_by(recipient: str, ending: Outcome) -> int | None:
    """Whose endings must stay in order, if anybody's."""
    return (ending.task.owner_id or None) if recipient == ending.task.owner_kind else None
