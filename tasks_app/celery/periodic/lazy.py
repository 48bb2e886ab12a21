"""Arguments of the beat schedule that are a `BeatLazyFunc`, which Celery's own beat calls for each slot.

A row cannot hold a function. It holds a placeholder, and the function is taken from the entry of its name.
"""

from collections.abc import Mapping
from typing import Any

from celery.beat import BeatLazyFunc
from django.db import transaction

from tasks_app.celery.messages import tagged
from tasks_app.core import codec
from tasks_app.exceptions import InvalidInput

PLACEHOLDER = "<BeatLazyFunc>"

Entry = Mapping[str, Any]  # Of the beat schedule.


def storable(entry: Entry) -> codec.Object:
    """Return the entry's `args` and `kwargs` for its row."""

    def stored(value: object) -> object:
        return PLACEHOLDER if isinstance(value, BeatLazyFunc) else value

    return {
        "args": [stored(value) for value in entry.get("args") or ()],
        "kwargs": {name: stored(value) for name, value in (entry.get("kwargs") or {}).items()},
    }


def evaluated(args: list[Any], kwargs: codec.Object, entry: Entry) -> tuple[list[Any], codec.Object]:
    """Return a row's arguments with the values of this moment in the place of their placeholders."""

    def value(place: int | str, stored: object) -> object:
        if stored != PLACEHOLDER:
            return stored
        declared = {**dict(enumerate(entry.get("args") or ())), **(entry.get("kwargs") or {})}
        if not isinstance(function := declared.get(place), BeatLazyFunc):
            raise InvalidInput(f"The beat schedule has no BeatLazyFunc for its argument {place!r}.")
        with transaction.atomic():  # A query that fails must not break the firing of the other rows.
            return tagged({str(place): function()})[str(place)]

    return [value(*each) for each in enumerate(args)], {name: value(name, kwargs[name]) for name in kwargs}
