"""How a schedule is refused."""

import reprlib
from collections.abc import Collection

from tasks_app.exceptions import InvalidInput, did_you_mean

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 70


class InvalidSchedule(InvalidInput):
    """A schedule that is malformed or can never fire."""


class NeverFires(InvalidSchedule):
    """A well-formed cron expression that no date matches."""


class MissingExtra(InvalidSchedule):
    """A schedule that may be sound, and that this installation cannot read."""


def shown(value: object) -> str:
    """Quote a user's value so that a message stays one short line."""
    return _brief.repr(value)


def one_of(word: object, choices: Collection[str]) -> str:
    """Advise on a wrong word: the nearest choice, or else all of them."""
    nearest = did_you_mean(word.lower(), choices).strip() if isinstance(word, str) else ""
    return nearest or f"Use one of {', '.join(choices)}."
