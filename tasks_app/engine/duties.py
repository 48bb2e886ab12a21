"""Periodic work that the upkeep process of every worker does."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from django.db.models import QuerySet

Duty = Callable[[], None]


registered: dict[Duty, "When"] = {}


class When(NamedTuple):
    seconds: float
    if_any: Sequence[QuerySet[Any]]


def every(seconds: float, *, if_any: Sequence[QuerySet[Any]] = ()) -> Callable[[Duty], Duty]:
    """Register a duty for the upkeep of every worker. Several workers may do it at the same time.

    With `if_any`, it is passed over while all those sets of rows are empty, which costs far less.
    """

    def register(duty: Duty) -> Duty:
        registered[duty] = When(seconds, if_any)
        return duty

    return register
