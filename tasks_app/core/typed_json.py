"""Reading JSON that people type, in which a repeated key is a slip and must not pass unnoticed."""

import json
from collections import Counter
from typing import Any

import msgspec

from tasks_app.exceptions import InvalidInput


def loads(text: str | bytes) -> Any:
    return json.loads(text, object_pairs_hook=_without_repeats)


def decode(text: str, kind: Any = Any) -> Any:
    """Stricter than `loads`, which takes NaN and lone surrogates."""
    value = msgspec.json.decode(text, type=kind)
    loads(text)
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers keep only the last value of a repeated key."""
    if len(mapping := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise InvalidInput(
            f"The JSON has the key {key!r:.80} twice, and only one of its values could be kept."
        )
    return mapping
