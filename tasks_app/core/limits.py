"""The limits that a task can be given, and the keys that divide its calls among them."""

import inspect
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from string import Formatter
from typing import Annotated, NamedTuple

import msgspec

from tasks_app.core import codec
from tasks_app.core.durations import Duration, format_duration, to_seconds
from tasks_app.core.names import function_name, is_function
from tasks_app.exceptions import InvalidInput, did_you_mean

Key = str | Callable[..., object]

MOST = 10**9
LONGEST_KEY = 200
MOST_LIMITS = 128  # A claim takes a lock for each, and PostgreSQL has room for only some thousands.
SHORTEST_WINDOW, LONGEST_WINDOW = 0.001, 366 * 86_400
_FIELD = re.compile(r"([^\W\d]\w*)(?:\.[^\W\d_]\w*|\[[^\]]+\])*")


class Limit(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A `Concurrency`, or with `per` a `Rate`, as it is stored."""

    size: Annotated[int, msgspec.Meta(ge=1, le=MOST)]
    per: Annotated[float, msgspec.Meta(ge=SHORTEST_WINDOW, le=LONGEST_WINDOW)] | None = None
    key: str | None = None
    scope: Annotated[str, msgspec.Meta(pattern=r"^[\w.:/ -]{1,100}\Z")] | None = None

    def name(self, task_type: str) -> str:
        """Limits of one name count together. It leaves out the size, which an operator may override."""
        kind = f"rate per {format_duration(timedelta(seconds=self.per))}" if self.per else "concurrency"
        if self.scope:
            return f"scope {self.scope}: {kind}{' by key' if self.key else ''}"
        return f"{task_type}: {kind}{f' by {self.key}' if self.key else ''}"


@dataclass(frozen=True)
class Concurrency:
    """At most `size` tasks run at once: of the type or the `scope`, and for each `key` if there is one."""

    size: int
    key: Key | None = None
    scope: str | None = None


@dataclass(frozen=True)
class Rate:
    """At most `size` tasks start in any window of the length `per`. They are counted as by `Concurrency`."""

    size: int
    per: Duration
    key: Key | None = None
    scope: str | None = None


def checked_limits(given: object) -> tuple[Limit, ...]:
    """Return limits as they are stored. Each may be given in that form too, as from JSON."""
    if not isinstance(given, list | tuple):
        raise InvalidInput(f"The option limits is a list of Concurrency and Rate, not {given!r}.")
    if len(given) > MOST_LIMITS:
        raise InvalidInput(f"A task can have {MOST_LIMITS} limits at most, not {len(given):,}.")
    limits = tuple(map(_checked_limit, given))
    names = [limit.name("The task") for limit in limits]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InvalidInput(f"Two of the limits count the same thing ({twice[0]}). Keep one.")
    return limits


def _checked_limit(given: object) -> Limit:
    if isinstance(given, Concurrency | Rate):
        fields = dict(vars(given))
    elif isinstance(given, Limit):
        fields = msgspec.to_builtins(given)
    elif isinstance(given, dict):
        fields = dict(given)
    else:
        raise InvalidInput(f"A limit is a Concurrency or a Rate, not {given!r}.")
    if "per" in fields:
        fields["per"] = to_seconds("The window of a Rate", fields["per"])
    if fields.get("key") is not None:
        fields["key"] = checked_key(fields["key"])
    try:
        return msgspec.convert(fields, Limit)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"The limit {given!r} is not valid: {error}.") from None


class _KeyReader(NamedTuple):
    read: Callable[[codec.Object], object]
    arguments: Collection[str]  # Those that it cannot do without.


# Options are stored as JSON, so they name a function. Only one that this process was given can be called.
_functions: dict[str, _KeyReader] = {}


def checked_key(key: object) -> str:
    """Return a key as it is stored: a format string, or the name of a function."""
    if callable(key):
        return _register(key)
    if not isinstance(key, str) or not key.strip() or len(key) > LONGEST_KEY or not key.isprintable():
        raise InvalidInput(
            f'A key is a function, or one short line over the arguments like "{{customer}}"; not {key!r}.'
        )
    if not is_function(key):
        _template(key)
    return key


def check_fit(key: str, arguments: Collection[str] | None, subject: str) -> None:
    """Refuse a key that needs an unknown argument, or has lost its braces. None allows any argument."""
    needed = _reader(key).arguments
    if key in (arguments or ()):
        raise InvalidInput(
            f"The key {key!r} is fixed text, so all calls of {subject} would count together. "
            f"Write '{{{key}}}' to count by that argument, or choose other text."
        )
    if arguments is not None and (unknown := [name for name in needed if name not in arguments]):
        hint = did_you_mean(unknown[0], arguments)
        raise InvalidInput(f"The key {key!r} needs {unknown[0]!r}, which is no argument of {subject}.{hint}")


def key_value(key: str, arguments: codec.Object) -> str:
    reader = _reader(key)
    try:
        return str(reader.read(arguments))
    except Exception as error:
        raise InvalidInput(f"The key {key!r} cannot be made from these arguments: {error!r}.") from error


def _reader(key: str) -> _KeyReader:
    if not is_function(key):
        return _template(key)
    if key not in _functions:
        raise InvalidInput(
            f"The key {key!r} is not known in this process. "
            "Give the function to @task in a module that workers import, or use a format string."
        )
    return _functions[key]


@lru_cache(maxsize=1024)
def _template(key: str) -> _KeyReader:
    try:
        fields = [(field, spec) for _, field, spec, _ in Formatter().parse(key) if field is not None]
    except ValueError as error:
        raise InvalidInput(f"The key {key!r} is not a format string: {error}.") from None
    names = []
    for field, spec in fields:
        if spec or not (match := _FIELD.fullmatch(field)):
            raise InvalidInput(
                f'Each field of the key {key!r} must name an argument, like "{{customer}}" or "{{a[id]}}".'
            )
        names.append(match[1])
    return _KeyReader(key.format_map, names)


def _register(function: Callable[..., object]) -> str:
    if not inspect.isfunction(function):
        raise InvalidInput(f"A key that is callable must be a def or a lambda, not {function!r}.")
    name = function_name(function)
    parameters = inspect.signature(function).parameters.values()
    if any(each.kind in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL) for each in parameters):
        raise InvalidInput(f"The key {function.__qualname__} must take the task's arguments by name.")
    named = {each.name: each for each in parameters if each.kind is not each.VAR_KEYWORD}
    takes_all = len(named) < len(parameters)

    def read(arguments: dict[str, object]) -> object:
        return function(**{key: value for key, value in arguments.items() if takes_all or key in named})

    _functions[name] = _KeyReader(read, [key for key, each in named.items() if each.default is each.empty])
    return name
