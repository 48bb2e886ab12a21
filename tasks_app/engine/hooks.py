"""Where features plug into the engine, so that the engine need not import them."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tasks_app.engine.outcomes import Outcome

Handler = Callable[[list["Outcome"]], None]
Chore = Callable[[], None]

owners: dict[str, Handler] = {}
observers: list[Handler] = []
chores: dict[Chore, float] = {}


def owner(kind: str) -> Callable[[Handler], Handler]:
    """Register the handler for the final outcomes of the tasks with an owner of this kind.

    It runs in the transaction that settles them. If it raises, it is called again with one outcome at a
    time, and then with a failure in the place of the outcome that it could not take.
    """

    def register(handler: Handler) -> Handler:
        owners[kind] = handler
        return handler

    return register


def observer(handler: Handler) -> Handler:
    """Register a handler for all final outcomes. It runs after the owners', on the hot path."""
    observers.append(handler)
    return handler


def every(seconds: float) -> Callable[[Chore], Chore]:
    """Register a chore for the upkeep of every worker. Several workers may do it at the same time."""

    def register(chore: Chore) -> Chore:
        chores[chore] = seconds
        return chore

    return register
