"""How features follow their tasks, without the engine importing them.

A task's owner, and then every observer, hears of its final outcome in the transaction that settles it. An
ending that one of them cannot take now is stored and taken up later. The task's record is never changed.

Locks are taken in one order: an owner's row, then its tasks. Somebody who cancels a run locks the run and
then waits for its task's row. Settling has that row already, and if it waited for the run in turn, the two
would deadlock. So a handler locks with `skip_locked`, and returns the endings whose owners it did not get.
"""

import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar

from django.db.models import Model

from tasks_app.engine.tasks.outcomes import Outcome

# It returns the endings that it has left alone because somebody else holds their owner's row.
Handler = Callable[[list[Outcome]], list[Outcome] | None]
Reporter = Callable[[list[Outcome]], object]

PATIENCE_SECONDS = 0.1  # Long enough for a beat or another worker to be done with a row.

handlers: dict[str, Handler] = {}  # By owner kind, or by an observer's name.
observers: list[str] = []
failable_kinds: set[str] = set()
reporters: list[Reporter] = []
_current: ContextVar[Sequence[Outcome]] = ContextVar("current endings", default=())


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


def call_handler(recipient: str, endings: list[Outcome]) -> list[Outcome]:
    """Return the endings that it has left alone."""
    outer = _current.set(endings)
    try:
        return handlers[recipient](endings) or []
    finally:
        _current.reset(outer)


def current_endings() -> Sequence[Outcome]:
    """Within a handler, return the endings that it was given. Elsewhere there are none."""
    return _current.get()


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
