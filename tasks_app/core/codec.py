"""Arguments and results as stored JSON. A value that would not come back the same is refused."""

import math
from collections.abc import Callable
from typing import Any

import msgspec
from django.db.models import Model
from kombu.utils import json as celery_json

from tasks_app import conf
from tasks_app.core import encryption
from tasks_app.exceptions import InvalidInput

Object = dict[str, Any]  # A decoded JSON object.

# In the place of a Celery task's result, the history may have an object with one of these keys.
REPR_KEY, REPLACED_KEY = "__repr__", "__replaced__"

_encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode


def encode(value: Any, what: str = "data") -> str:
    """Return `value` as JSON, or raise InvalidInput naming the part of it that JSON cannot hold."""
    try:
        encoded = _encode(value)
    except (TypeError, ValueError, RecursionError, msgspec.EncodeError) as error:
        raise InvalidInput(_first_fault(value, what) or f"The {what} is not JSON: {error}.") from None
    size, limit = len(encoded), conf.MAX_PAYLOAD_BYTES.value
    if size > limit:
        raise InvalidInput(
            f"The {what} takes {size:,} bytes; the limit is {limit:,} (SCHEDULER_MAX_PAYLOAD_BYTES). "
            "Store it elsewhere and pass a reference."
        )
    depth = conf.MAX_PAYLOAD_DEPTH.value
    may_be_deep = size > 2 * depth and encoded.count(b"[") + encoded.count(b"{") > depth
    if (may_be_deep or decode(encoded) != value) and (fault := _first_fault(value, what)):
        raise InvalidInput(fault)
    return encoded.decode()


def _first_fault(value: Any, what: str, path: tuple[str | int, ...] = ()) -> str | None:
    if isinstance(value, dict | list):
        if len(path) >= (depth := conf.MAX_PAYLOAD_DEPTH.value):
            return (
                f"{_place(what, path[:1])} is nested more than {depth} levels deep "
                "(SCHEDULER_MAX_PAYLOAD_DEPTH)."
            )
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(value, dict) and not isinstance(key, str):
                return f"{_place(what, path)} has the key {key!r}, and JSON keys must be text."
            if fault := _first_fault(item, what, (*path, key)):
                return fault
        return None
    if isinstance(value, float) and not math.isfinite(value):
        return f"{_place(what, path)} is {value}, which JSON cannot hold."
    if isinstance(value, str) and value.encode(errors="replace").decode() != value:
        return f"{_place(what, path)} holds a lone surrogate, which is not valid Unicode."
    if value is None or isinstance(value, str | int | float):
        return None
    return (
        f"{_place(what, path)} is of type {type(value).__name__}, "
        f"which would not come back the same from JSON. {advice(value)}"
    )


def why_not_stored(result: object) -> str | None:
    """Return the reason if what the history has as a task's result only stands in for it."""
    if not (isinstance(result, dict) and len(result) == 1):
        return None
    if REPR_KEY in result:
        return "It is not JSON or is over SCHEDULER_MAX_PAYLOAD_BYTES, so only the start of its repr is kept."
    if REPLACED_KEY in result:
        return f"The task replaced itself. Ask Celery for the result of {result[REPLACED_KEY]}."
    return None


def untagged(value: object) -> Any:
    """Return a JSON value with a time, a decimal, a UUID or bytes in the place of each of Celery's tags."""
    return celery_json.loads(_encode(value))


def advice(value: object) -> str:
    """Say what to store in the place of a value that JSON cannot hold."""
    if isinstance(value, Model):
        return "Pass its primary key."
    return "Use a list." if isinstance(value, tuple | set | frozenset) else "Use an id, a number or text."


def _place(what: str, path: tuple[str | int, ...]) -> str:
    if not path:
        return f"The {what}"
    return f"In the {what}, {path[0]!r}" + "".join(f"[{key!r}]" for key in path[1:])


def _slice(text: str, start: int, end: int) -> str:
    return text[start:end]


def storable(text: str, edge: int | None = None, part: Callable[[str, int, int], str] = _slice) -> str:
    """Return text that every database takes, keeping `edge` characters at each end of a long one."""
    edge, length = edge or conf.OUTPUT_EDGE_BYTES.value, len(text)
    # The margin spares text that was cut already. Encrypted text was too, and must stay whole.
    if (surplus := length - 2 * edge) > 100 and not encryption.is_encrypted(text):
        head, tail = part(text, 0, edge), part(text, length - edge, length)
        text = f"{head}\n[… {surplus:,} characters left out …]\n{tail}"
    else:
        text = part(text, 0, length)
    return text.replace("\0", "\ufffd").encode(errors="backslashreplace").decode()
