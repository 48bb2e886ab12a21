"""Offering endings to one handler, and keeping a fault with one ending from harming the others."""

import logging
from contextlib import nullcontext
from typing import NamedTuple

from django.db import transaction

from tasks_app.core.halving import Halving
from tasks_app.engine.database import db_errors
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks.outcomes import Outcome

logger = logging.getLogger("belfry")


class HandlerFailed(Exception):
    """A handler has raised outside a savepoint. Roll back, and start over `with_savepoints`."""


class Undelivered(NamedTuple):
    """An ending that was not taken: for a fault, or else because it has to wait."""

    outcome: Outcome
    fault: Exception | None = None


def offer(recipient: str, endings: list[Outcome], *, with_savepoints: bool = True) -> list[Undelivered]:
    """Return what is not taken. Without savepoints, a handler's fault raises HandlerFailed."""
    if recipient not in owners.handlers:  # During a rolling deploy, another worker may know it.
        return [Undelivered(ending, LookupError(f"No worker knows a {recipient!r}.")) for ending in endings]
    left: list[Undelivered] = []
    parts = Halving(endings)
    for part in parts:
        # If an earlier half has left one of an owner's endings, its later ones must not overtake that.
        if behind := {ordered_by(recipient, ending) for ending, _ in left} - {None}:
            left += [Undelivered(ending) for ending in part if ordered_by(recipient, ending) in behind]
            if not (part := [ending for ending in part if ordered_by(recipient, ending) not in behind]):
                continue
        try:
            with transaction.atomic() if with_savepoints else nullcontext():
                refused = owners.call_handler(recipient, part)
            left += map(Undelivered, refused)
        except Exception as fault:
            if not with_savepoints:
                raise HandlerFailed from fault
            if transaction.get_rollback():
                raise  # The connection is lost, and the transaction with it.
            if db_errors.is_transient(fault) or not parts.split(part):
                logger.exception("The %s cannot take the ending of task %s yet.", recipient, part[0].task.id)
                left += [Undelivered(ending, fault) for ending in part]
    return left


def ordered_by(recipient: str, ending: Outcome) -> int | None:
    """Whose endings must stay in order, if anybody's."""
    return (ending.task.owner_id or None) if recipient == ending.task.owner_kind else None
