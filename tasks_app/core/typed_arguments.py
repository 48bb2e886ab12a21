"""Fitting the arguments that people type to the annotations of their task."""

from collections.abc import Mapping
from contextlib import suppress
from inspect import Parameter
from types import GenericAlias
from typing import Any, NoReturn

import msgspec

from tasks_app.core.annotated import resolved
from tasks_app.core.conversions import Conversion, is_plain
from tasks_app.core.notation import readable
from tasks_app.core.registry import TaskType
from tasks_app.exceptions import InvalidInput


def fitted_arguments(task_type: TaskType, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments as they are annotated, such as 42 for "42". Refuse "abc" for an `int`.

    Calls in code are spared this: an annotation that is slightly off must not stop a program that works.
    """
    parameters = task_type.signature.parameters
    others = next((each for each in parameters.values() if each.kind is Parameter.VAR_KEYWORD), None)
    fitted = dict(arguments)
    for name, value in arguments.items():
        parameter = parameters.get(name, others)
        if parameter is None or parameter.annotation is Parameter.empty:
            continue
        if value is None and parameter.default is None:
            continue
        try:
            hint = resolved(parameter.annotation, task_type.function)
        except Exception:  # An annotation in quotes is any expression.
            continue
        hint = GenericAlias(list, hint) if parameter.kind is Parameter.VAR_POSITIONAL else hint
        fitted[name] = _fitted(value, hint, f"The argument {name!r} of {task_type.name}")
    return fitted


def _fitted(value: Any, hint: Any, place: str) -> Any:
    if conversion := Conversion.of(hint):
        conversion.dump(readable(value), place)
    elif readable(value) == value:  # Whoever writes one of Celery's tags means that type.
        try:
            # JSON cannot tell what fits a class of the project's own, or a union of two kinds of list.
            with suppress(NotImplementedError, TypeError, NameError):
                msgspec.json.decode(msgspec.json.encode(value), type=hint, dec_hook=_unknown_class)
        except msgspec.ValidationError as error:
            with suppress(msgspec.ValidationError):
                return _converted(value, hint)
            raise InvalidInput(f"{place} does not fit its annotation: {error}.") from None
    return value


def _converted(value: Any, kind: Any) -> Any:
    """Read a number or a truth value that has quotes too many, or digits that have none, also in a list.

    Raise `msgspec.ValidationError` for any other value that is not of the kind.
    """
    # To convert an object would drop the keys that its annotation does not name.
    if not any(isinstance(each, dict | list) for each in (value if isinstance(value, list) else [value])):
        for spelling in [value, str(value)] if type(value) is int else [value]:
            with suppress(msgspec.ValidationError):
                if is_plain(read := msgspec.convert(spelling, kind, strict=False)):  # Not so "nan".
                    return read
    raise msgspec.ValidationError


def _unknown_class(*_: Any) -> NoReturn:
    raise NotImplementedError
