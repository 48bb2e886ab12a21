"""Keeping secrets out of what people see: arguments, commands, errors and output.

A secret is known by what introduces it: a name such as `password`, or its place in a URL or a command line.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from heapq import nlargest
from typing import Any

import msgspec

from tasks_app.core import codec

MASK = "********"
# Anything shorter turns up in ordinary text, which masking its repeats would only garble.
SHORTEST_SECRET = 4
MAX_SECRETS = 1000

_WORD = r"passw|passphrase|secret|token|credential|authorization|api[-_]?key|private[-_]?key|access[-_]?key"
_NAME = rf"(?:{_WORD})[\w-]{{0,40}}"
_OPTION = rf"(?<![\w-])--(?!no-)[\w-]{{0,40}}?{_NAME}"
_SAME_COMMAND = r"[^\n|;&]{0,200}?"
_INTRODUCTIONS = (
    r"authorization: ?(?:(?:bearer|basic|token) )?",  # HTTP headers
    r"\b(?:x|private)-[\w-]{0,40}(?:token|key|secret): ?",
    rf"{_NAME}=",
    rf"{_OPTION}[ \t]++(?!-)",
    rf"""{_NAME}\\?["']? *+[:=] *+(?=[b\\]?["'])""",  # JSON, a dictionary, or a line of a traceback
    r"""passw(?:or)?d["']: ?(?=\d)""",
    r"passw(?:or)?d: (?=\S++(?:[\r\n]|\Z))",  # YAML
    r"\b(?:password|identified by)\s++(?=')",  # SQL
    rf"\b(?:mysql|mariadb){_SAME_COMMAND} (?-i:-p)",
    r"\bsshpass -p ?",
    rf"\bcurl\b{_SAME_COMMAND} (?:-[a-z]{{0,5}}u ?|--user[ =])[^\s:]{{1,200}}:",
)
# The last is a string inside another, as of JSON in a shell command.
_QUOTED = r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'|\\"(?:[^\\\n]|\\[^"\n])*+\\\""""
_QUOTED_VALUE = rf"""b?(?:{_QUOTED})+[^\s&|;,)}}\]"']*"""
_BARE_VALUE = r"""(?:[^\s&]*\\ )*[^\s&]*[^\s&"';]"""
_INTRODUCED = re.compile(rf"({'|'.join(_INTRODUCTIONS)})({_QUOTED_VALUE}|{_BARE_VALUE})", re.I)
_IN_URL = re.compile(r"(://[^\s:/@]{0,200}:)([^\s/]{1,500})(?=@)")
_SECRET_NAME = re.compile(_WORD, re.I)
_LONE_OPTION = re.compile(_OPTION, re.I)
_OPTION_WITH_VALUE = re.compile(rf"({_OPTION}=)(.*)", re.I | re.S)
# Every introduction has one of these, in lower case. Most text has none, and is spared the slower patterns.
_HINT = re.compile(rf"{_WORD}|key:|identified|mysql|mariadb|sshpass|curl|://[^\s:/@]{{0,200}}:")


def masked(value: Any) -> Any:
    """Return a copy of a JSON value to be shown, with every secret in it masked."""
    if isinstance(value, dict):
        return {key: MASK if _is_secret(key, item) else masked(item) for key, item in value.items()}
    if isinstance(value, list):
        return [MASK if _is_value_of_option(value, n) else masked(item) for n, item in enumerate(value)]
    if not isinstance(value, str):
        return value
    option = _OPTION_WITH_VALUE.fullmatch(value)
    return option[1] + MASK if option else _masked_where_introduced(value)


def masked_by_name(value: Any) -> Any:
    """Mask only the values that have a secret's name. A form can put back no mere part of a value."""
    if isinstance(value, dict):
        return {key: MASK if _is_secret(key, item) else masked_by_name(item) for key, item in value.items()}
    if isinstance(value, list):
        return [masked_by_name(item) for item in value]
    return value


def masked_text(text: str, stored_arguments: str = "") -> str:
    """Mask the secrets in a command, an error or output, also those of a task's arguments that it repeats."""
    return codec.storable(_masked_where_introduced(masked_repeats(text, stored_arguments)))


def masked_repeats(text: str, stored_arguments: str) -> str:
    """Mask only the secrets of a task's arguments, under whatever name the text repeats them."""
    if _HINT.search(stored_arguments.lower()):
        with suppress(msgspec.DecodeError, RecursionError):
            for secret in _secrets_of(codec.decode(stored_arguments)):
                text = text.replace(secret, MASK)
    return text


def preview(stored: str, length: int = 256, *, stored_arguments: str = "") -> str:
    """Return the beginning of stored JSON, masked. For a result, give the arguments that it may repeat."""
    if _HINT.search(stored[:length].lower()):
        try:
            stored = msgspec.json.encode(masked(codec.decode(stored))).decode()
        except (msgspec.DecodeError, RecursionError):
            return MASK
    if stored_arguments:
        stored = masked_repeats(stored, stored_arguments)
    return stored if len(stored) <= length else stored[:length] + "…"


def _is_secret(name: str, value: Any) -> bool:
    is_a_count = type(value) is int and name.lower().endswith("tokens")
    return bool(_SECRET_NAME.search(name)) and not is_a_count


def _masked_where_introduced(text: str) -> str:
    if not _HINT.search(text.lower()):
        return text
    return _IN_URL.sub(rf"\1{MASK}", _INTRODUCED.sub(rf"\1{MASK}", text))


def _secrets_of(value: Any) -> list[str]:
    """The longest first, since one may hold another. Each also as an exception and as JSON show it."""
    found = {
        form
        for secret in _secrets_in(value)
        for form in (secret, repr(secret)[1:-1], msgspec.json.encode(secret).decode()[1:-1])
    }
    return nlargest(MAX_SECRETS, (each for each in found if len(each) >= SHORTEST_SECRET), key=len)


def _secrets_in(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _secrets_in(item, is_secret or _is_secret(key, item))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _secrets_in(item, is_secret or _is_value_of_option(value, index))
    elif is_secret and type(value) in (str, int):
        yield str(value)
    elif isinstance(value, str) and _HINT.search(value.lower()):
        if option := _OPTION_WITH_VALUE.fullmatch(value):
            yield option[2]
        for _, typed in _INTRODUCED.findall(value) + _IN_URL.findall(value):
            yield typed.strip("\"'")
            # What a shell makes of it: the next command may follow with no space, and quotes go.
            yield re.sub(r"""[;|)].*|["'\\]""", "", typed)


def _is_value_of_option(items: list[Any], index: int) -> bool:
    """As in a program's arguments: ["--password", "hunter2"]."""
    before = items[index - 1] if index else None
    return isinstance(before, str) and bool(_LONE_OPTION.fullmatch(before)) and str(items[index])[:2] != "--"
