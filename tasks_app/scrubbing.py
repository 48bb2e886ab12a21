"""Keeping secrets out of mail, Flower and the admin, where a command, an error or output repeats them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from tasks_app import payloads
from tasks_app.masking import MASK, SECRET_NAME

# Anything shorter turns up in ordinary text, which masking would only garble.
SHORTEST_SECRET = 4
MAX_SECRETS = 1000

_NAME = rf"(?:{SECRET_NAME.pattern})[\w-]{{0,40}}"
_QUOTED = r""""[^"\n]{0,500}"|'[^'\n]{0,500}'"""
_INTRODUCTIONS = (
    r"authorization: ?(?:(?:bearer|basic|token) )?",  # HTTP headers
    r"\bx-[\w-]{0,40}(?:token|key|secret): ?",
    rf"{_NAME}=",
    rf"--[\w-]{{0,40}}?{_NAME} (?!-)",
    rf"""{_NAME}["']? ?[:=] ?(?=["'])""",  # JSON, a dictionary, or a line of a traceback
)
_ASSIGNED = re.compile(rf"({'|'.join(_INTRODUCTIONS)})(?:{_QUOTED}|[^\s&]+)", re.IGNORECASE)
_IN_URL = re.compile(r"(://[^\s:/@]{0,200}:)[^\s/]{1,500}(?=@)")


class Scrubber:
    """Masks a task's secret arguments, a value that follows a secret's name, and the password in a URL."""

    def __init__(self, stored_arguments: str) -> None:
        found: set[str] = set()
        if SECRET_NAME.search(stored_arguments):
            with suppress(msgspec.DecodeError, RecursionError):
                found.update(_secrets_in(payloads.decode(stored_arguments)))
        self._secrets = sorted(found, key=len, reverse=True)[:MAX_SECRETS]

    def __call__(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        masked = _IN_URL.sub(rf"\1{MASK}", _ASSIGNED.sub(rf"\1{MASK}", text))
        return payloads.storable(masked)


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, is_secret or bool(SECRET_NAME.search(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _secrets_in(item, is_secret)
    elif is_secret and type(value) in (str, int) and len(str(value)) >= SHORTEST_SECRET:
        yield str(value)
        yield repr(value).strip("'\"") or str(value)  # As an exception's message shows it.
