"""Keeping secrets out of mail, where a command, an error or output repeats them."""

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

_ASSIGNED = re.compile(
    rf"""((?:{SECRET_NAME.pattern})[\w-]{{0,40}}=)(?:"[^"\n]{{0,500}}"|'[^'\n]{{0,500}}'|[^\s&]+)""",
    re.IGNORECASE,
)
_IN_URL = re.compile(r"(://[^\s:/@]{0,200}:)[^\s/]{1,500}(?=@)")


class Scrubber:
    """Masks the values of a task's secret arguments, `PASSWORD=...`, and the password in a URL."""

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
