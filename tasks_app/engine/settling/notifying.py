"""Notifying owners and observers of endings, in the transaction that settles them."""

from collections import defaultdict
from functools import partial

from django.db import transaction

from tasks_app.core import features
from tasks_app.engine import hooks
from tasks_app.engine.settling import owners, pending_endings
from tasks_app.engine.settling.offering import Undelivered, offer
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import RunStatus


def notify_owners(endings: list[Outcome], *, with_savepoints: bool) -> None:
    """Offer each ending to its owner, and then to the observers. What one cannot take now is stored."""
    features.load()
    by_kind = defaultdict(list)
    for ending in endings:
        if ending.task.owner_kind:
            by_kind[ending.task.owner_kind].append(ending)
    for kind, owned in sorted(by_kind.items()):
        if _must_wait_for_commit(kind, owned):
            left = [Undelivered(ending) for ending in owned]
            transaction.on_commit(partial(pending_endings.redeliver_soon, kind, owned))
        else:
            left = _offer_in_order(kind, owned, with_savepoints)
        if left:
            pending_endings.store(kind, left)
            # Its owner may yet take a success for a failure, so observers hear of it only after the owner.
            later = {ending.task.id for ending, _ in left if ending.status is RunStatus.SUCCEEDED}
            endings = [ending for ending in endings if ending.task.id not in later]
    pending_endings.offer_to_observers(endings, with_savepoints=with_savepoints)


def _must_wait_for_commit(kind: str, endings: list[Outcome]) -> bool:
    """A run's next step passes through users' middleware, on which no outcome may depend.

    The cancel of a task that has not started is settled by whoever cancels, who may wait for the middleware.
    """
    return (
        bool(hooks.users_around_enqueue)
        and kind in owners.failable_kinds
        and any(each.started or each.status is not RunStatus.CANCELLED for each in endings)
    )


def _offer_in_order(kind: str, endings: list[Outcome], with_savepoints: bool) -> list[Undelivered]:
    """An ending waits behind those of its owner that are stored. A locked owner is tried for a moment."""
    left = []
    if behind := pending_endings.oldest_stored(kind, {ending.task.owner_id for ending in endings}):
        left = [Undelivered(ending) for ending in endings if ending.task.owner_id in behind]
        endings = [ending for ending in endings if ending.task.owner_id not in behind]
    for _ in owners.lock_attempts():
        refused = offer(kind, endings, with_savepoints=with_savepoints)
        if not refused or any(fault for _, fault in refused):
            break
        endings = [ending for ending, _ in refused]
    return left + refused
