"""How a schedule is refused."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches

from tasks_app.exceptions import InvalidInput

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 70


class InvalidSchedule(InvalidInput):
    """A schedule that is malformed or can never fire."""


class NeverFires(InvalidSchedule):
    """A well-formed cron expression that no date matches."""


def shown(value: object) -> str:
    """Quote a user's value so that a message stays one short line."""
    return _brief.repr(value)


def one_of(word: object, choices: Iterable[str]) -> str:
    """Advise on a wrong word: the nearest choice, or else all of them."""
    choices = list(choices)
    nearest = get_close_matches(word[:50].lower(), choices, n=1) if isinstance(word, str) else []
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Use one of {', '.join(choices)}."
