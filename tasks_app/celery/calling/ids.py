"""Refusing, at the call, an id that the database could not index. Later on, nobody would be there to tell."""

from collections.abc import Iterable, Mapping
from typing import Any

from tasks_app.celery.signatures import FOLLOWER_OPTIONS, MEMBER_ARGUMENTS
from tasks_app.exceptions import InvalidInput

# An entry of an index has at most 2,704 bytes in PostgreSQL, and that of a chord's member holds two ids.
LONGEST_ID_BYTES = 1000

_ID_OPTIONS = ("task_id", "group_id")


def check_id(given: object) -> None:
    text = str(given)
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidInput(f"The task id {text!r:.60} is not valid Unicode.") from None
    if size > LONGEST_ID_BYTES:
        raise InvalidInput(f"The task id {text!r:.60} has {size:,} bytes; the limit is {LONGEST_ID_BYTES:,}.")
    if "\0" in text:
        raise InvalidInput(f"The task id {text!r:.60} holds a NUL character.")


def check_signatures(signatures: Iterable[Any]) -> None:
    """Check the ids in signatures, or lists of them, with all their links and members."""
    unchecked = [*filter(None, signatures)]
    while unchecked:
        item = unchecked.pop()
        # A generator of members is left unread. Each of those is checked as it is sent.
        if type(item) in (list, tuple):
            unchecked += item
        elif isinstance(item, Mapping):
            options = item.get("options") or {}
            for name in _ID_OPTIONS:
                check_id(options.get(name))
            unchecked += map(options.get, FOLLOWER_OPTIONS)
            if item.get("subtask_type"):
                unchecked += map((item.get("kwargs") or {}).get, MEMBER_ARGUMENTS)
