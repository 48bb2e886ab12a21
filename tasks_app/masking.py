"""Hiding the values of arguments whose names suggest a secret, wherever arguments are shown."""

import re
from typing import Any

import msgspec

from tasks_app import payloads

MASK = "********"
SECRET_NAME = re.compile(
    r"passw|passphrase|secret|token|credential|authorization|(?:api|private|access)[-_]?key", re.IGNORECASE
)


def masked(value: Any) -> Any:
    """Return a copy of a JSON value with every secret in it masked."""
    if isinstance(value, dict):
        return {key: MASK if SECRET_NAME.search(key) else masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked(item) for item in value]
    return value


def preview(stored: str, length: int = 256) -> str:
    """Return the beginning of stored JSON, masked."""
    if SECRET_NAME.search(stored, 0, length):
        try:
            stored = msgspec.json.encode(masked(payloads.decode(stored))).decode()
        except msgspec.DecodeError:
            return MASK
    return stored if len(stored) <= length else stored[:length] + "…"
