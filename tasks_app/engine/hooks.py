"""Where features plug into the engine, so that the engine need not import them."""

from collections.abc import Callable

Chore = Callable[[], None]

chores: dict[Chore, float] = {}


def every(seconds: float) -> Callable[[Chore], Chore]:
    """Register a chore for the upkeep of every worker. Several workers may do it at the same time."""

    def register(chore: Chore) -> Chore:
        chores[chore] = seconds
        return chore

    return register
