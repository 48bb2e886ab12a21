"""How every face reads an id, and writes a time, a value or an error."""

import reprlib
from contextlib import suppress
from datetime import datetime, tzinfo
from typing import Any
from uuid import UUID

from django.utils import timezone

from tasks_app.exceptions import InvalidInput

LONGEST_TEXT = 100
MOST_DIGITS = 18  # More might not fit a database's integer.
FLOWER_ID_PREFIX = "belfry-"  # A bare number could be the id that somebody gave a Celery call.


def parse_id(text: str) -> int | None:
    """Return the number in `42` or `#42`, or None for text that is not the id of any row."""
    digits = text.strip().removeprefix("#")
    return int(digits) if digits.isdecimal() and len(digits) <= MOST_DIGITS else None


def plain_words(text: object, noun: str) -> str:
    """Return what somebody typed for a time or the like, in lower case and with single spaces."""
    if not isinstance(text, str) or len(text) > LONGEST_TEXT:
        raise InvalidInput(
            f"A {noun} is text of at most {LONGEST_TEXT} characters, not {reprlib.repr(text)}."
        )
    return " ".join(text.lower().split())


def time_to_string(moment: datetime | None, zone: tzinfo | None = None) -> str:
    """Write `YYYY-MM-DD HH:MM:SS`, by default in the configured time zone, or nothing for no time."""
    return f"{moment.astimezone(zone or timezone.get_default_timezone()):%Y-%m-%d %H:%M:%S}" if moment else ""


def time_with_zone(moment: datetime, zone: tzinfo | None = None) -> str:
    """The same with the zone's short name, which tells the two halves of a repeated hour apart."""
    local = moment.astimezone(zone or timezone.get_default_timezone())
    return f"{time_to_string(local, local.tzinfo)} {local.tzname()}"


def readable(value: Any) -> Any:
    """Return a JSON value with each UUID, decimal or time as its text, in the place of Celery's tag."""
    if isinstance(value, list):
        return [readable(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value if len(value) == 2 else None:
        case {"__type__": "uuid", "__value__": {"hex": str(digits)}}:
            with suppress(ValueError):
                return str(UUID(digits))
        case {"__type__": "datetime" | "date" | "time" | "decimal" | "bytes", "__value__": str(text)}:
            return text
    return {key: readable(item) for key, item in value.items()}


def first_line(error: Exception) -> str:
    """Drivers add hints and the statement to an error's cause."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
