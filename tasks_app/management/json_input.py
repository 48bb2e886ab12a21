"""JSON as it is given to a command: typed out, as @FILE, or as - for standard input."""

import json
import sys
from pathlib import Path
from typing import Any

from tasks_app import conf
from tasks_app.core import codec, typed_json
from tasks_app.exceptions import InvalidInput

# Indentation and escapes can make the text several times the size of the payload that it becomes.
SLACK = 8
EXAMPLE = """'{"name": "Ada"}'"""


def read_object(option: str, given: str) -> codec.Object:
    source: str | bytes = given
    if given == "-" or given.startswith("@"):
        limit = conf.MAX_PAYLOAD_BYTES.value
        source = _read(option, given.removeprefix("@"), SLACK * limit)
        if len(source) > SLACK * limit:
            raise InvalidInput(
                f"{option} is over the limit of {limit:,} bytes (SCHEDULER_MAX_PAYLOAD_BYTES)."
            )
    if not isinstance(value := _parse(option, source, f" Write it like {EXAMPLE}."), dict):
        raise InvalidInput(f"{option} must be a JSON object of arguments by name, like {EXAMPLE}.")
    return value


def read_file(path: str, most_bytes: int) -> Any:
    if len(content := _read("The command", path, most_bytes)) > most_bytes:
        raise InvalidInput(f"The file is over the limit of {most_bytes:,} bytes.")
    return _parse("The file", content)


def _parse(what: str, source: str | bytes, advice: str = "") -> Any:
    try:
        return typed_json.loads(source)
    except InvalidInput:
        raise
    except RecursionError:
        depth = conf.MAX_PAYLOAD_DEPTH.value
        raise InvalidInput(f"{what} is nested more than {depth} levels deep.") from None
    except ValueError as error:
        raise InvalidInput(f"{what} is not valid JSON: {_cause(error)}.{advice}") from None


def _cause(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    if not error.doc.strip():
        return "it is empty"
    around = error.doc[max(error.pos - 10, 0) : error.pos + 20]
    return f"{error.msg.removesuffix(' at')} in line {error.lineno}, column {error.colno}, near {around!r}"


def _read(reader: str, path: str, most_bytes: int) -> bytes:
    """Return one byte more than the most, if there is one."""
    try:
        with sys.stdin.buffer if path == "-" else Path(path).expanduser().open("rb") as file:
            return file.read(most_bytes + 1)
    except OSError as error:
        raise InvalidInput(f"{reader} cannot read {path!r}: {error.strerror}.") from None
