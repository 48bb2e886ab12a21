"""Digests by which another process, perhaps after a deploy, can tell that something is the same as before."""

import inspect
from collections.abc import Callable, Mapping
from hashlib import blake2b
from types import CodeType

import msgspec
from django.db.models import Model

from tasks_app.core.conversions import fields_of


def of_arguments(*arguments: object) -> str:
    return _digest(_as_bytes(arguments))


def of_code(function: Callable[..., object]) -> str:
    """From the code that this process has loaded, since a deploy may have replaced the file already."""
    return _digest(_code_as_text(inspect.unwrap(function).__code__).encode())


def _as_bytes(value: object) -> bytes:
    try:
        return _encode_sorted(value)
    except (TypeError, ValueError):  # As for a set whose members have no order, or a key that is not text.
        pass
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, list | tuple):
        return b"[%b]" % b",".join(map(_as_bytes, value))
    if isinstance(value, Mapping | set | frozenset):
        members = value.items() if isinstance(value, Mapping) else value
        return b"{%b}" % b",".join(sorted(map(_as_bytes, members)))
    return _as_bytes(_stand_in(value))


def _stand_in(value: object) -> object:
    """A step takes any object. A model counts by its primary key, and what JSON cannot hold by its class.

    Its `repr` would not do: that may hold an address or a field that a step changes, or run a query.
    """
    if isinstance(value, Model):
        return [value._meta.label, value.pk]
    if isinstance(value, str):
        return "".join(value)
    if isinstance(value, Mapping):
        return dict(value)
    return (not isinstance(value, type) and fields_of(value)) or type(value).__qualname__


_encode_sorted = msgspec.json.Encoder(order="sorted", enc_hook=_stand_in).encode


def _code_as_text(value: object) -> str:
    """Without its file and its line numbers, which change with the code around it."""
    if isinstance(value, CodeType):
        return repr((value.co_code, value.co_names, [*map(_code_as_text, value.co_consts)]))
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _digest(data: bytes) -> str:
    return blake2b(data, digest_size=8).hexdigest()
