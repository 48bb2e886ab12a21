"""What the history keeps of a call that nothing will repeat: what pages show of it, and its ids."""

import re
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from tasks_app.core import codec, encryption, masking
from tasks_app.core.masking import IN_DATA, MASK, PARAMS_HEADER, SHOWN_HEADER

RESULT_HEADER = "shown_result"  # The result as pages show it, if it repeats a secret that is gone.
CELERYS_JOIN = "celery.chord_unlock"  # Its arguments are the rest of a canvas.

# Of a Celery message, the history keeps these and the headers, which hold its ids and its trace.
_PLACE_IN_CANVAS = ("canvas_id", "retried_at", "shares")
_SPENT_HEADERS = ("argsrepr", "kwargsrepr", "origin")
# Arguments by position, as in a signature, have no names that would give their secrets away.
_BY_POSITION = re.compile('gs"(?<="args")')  # It begins with its rarest character, which is quickest.


class Trimmed(NamedTuple):
    """Both are stored JSON, or None if the stored value can stay as it is."""

    data: str | None = None
    headers: str | None = None


UNCHANGED = Trimmed()


def suspects_among(calls: Sequence[str]) -> set[int]:
    """Return the indexes of the calls whose data may hold secrets. One search of all is the quickest."""
    joined = "".join(calls)
    hints = [*masking.hints_in(joined), *(key.start() for key in _BY_POSITION.finditer(joined))]
    ends = [*accumulate(map(len, calls))] if hints else []
    return {bisect(ends, hint) for hint in hints}


def trimmed(
    task_type: str, data: str, headers: str | None, result: str | None, *, has_secrets: bool = True
) -> Trimmed:
    """Take and return stored JSON. Trimming a call a second time changes nothing."""
    if not (has_secrets or headers):
        return UNCHANGED
    try:
        kept = codec.decode(headers) if headers else {}
        if not isinstance(kept, dict):
            return UNCHANGED
        _trim_message(kept)
        if PARAMS_HEADER in kept:
            _note_shown_result(kept, result, masking.inputs_json(task_type, data, headers))
            kept[PARAMS_HEADER] = masking.masked_value(kept[PARAMS_HEADER])
        kept_data = data
        if has_secrets or SHOWN_HEADER in kept:
            kept_data = _trim_arguments(task_type, data, kept, result)
        kept_headers = _as_json(kept) if kept else headers
    except (msgspec.DecodeError, RecursionError):  # A damaged row must still be able to end.
        return UNCHANGED
    return Trimmed(
        None if kept_data == data else kept_data, None if kept_headers == headers else kept_headers
    )


def _trim_message(headers: codec.Object) -> None:
    if isinstance(message := headers.get("celery"), dict):
        headers["celery"] = kept = {name: message[name] for name in _PLACE_IN_CANVAS if name in message}
        if own := {
            name: value for name, value in message.get("headers", {}).items() if name not in _SPENT_HEADERS
        }:
            kept["headers"] = masking.masked_by_name(own)
    elif isinstance(call := headers.get("django"), dict) and "args" in call:
        # They did not fit the function's signature, so they have no names, and no page shows them.
        call["args"] = [MASK] * len(call["args"])


def _trim_arguments(task_type: str, data: str, headers: codec.Object, result: str | None) -> str:
    """Return the data to keep, and note in the headers what pages need to show the same as before."""
    if encryption.is_encrypted(data):
        # Pages show nothing of it. Belfry's own tasks take only ids, and are encrypted for what they send.
        return data if task_type.startswith("belfry.") else _as_json({encryption.MARKER: MASK})
    real, arguments = codec.decode(data), masking.named_json(task_type, data)
    shown = masking.shown(task_type, real, headers)
    kept = masking.masked_value(shown, "" if shown is real else arguments)
    _note_shown_result(headers, result, arguments)
    if kept == shown and SHOWN_HEADER not in headers and task_type != CELERYS_JOIN:
        return data
    if shown is not real:
        headers[SHOWN_HEADER] = IN_DATA
    return _as_json(kept)


def _note_shown_result(headers: codec.Object, result: str | None, inputs: str) -> None:
    if result is not None:
        value = codec.decode(result)
        if (shown := masking.masked_value(value, inputs)) != masking.masked(value):
            headers.setdefault(RESULT_HEADER, shown)


def _as_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
