"""A task type whose annotations say how its arguments and its result come back from JSON."""

import inspect
from collections.abc import Callable, Coroutine, Mapping
from functools import cached_property
from inspect import Parameter
from types import CoroutineType, GenericAlias, SimpleNamespace
from typing import Any, get_type_hints

from tasks_app.core import codec
from tasks_app.core.conversions import Conversion, is_plain
from tasks_app.core.options import TaskOptions
from tasks_app.core.registry import TaskType

_RESULT = "return"  # No argument can have this name.


def task_type_for(name: str, function: Callable[..., Any], options: TaskOptions) -> TaskType:
    """Return the plain type, which costs nothing, unless an annotation converts or may come to."""
    annotated = AnnotatedTaskType(name, function, options)
    conversions, is_complete = annotated.read_annotations()
    return TaskType(name, function, options) if is_complete and not conversions else annotated


def resolved(annotation: Any, function: Callable[..., Any]) -> Any:
    """Evaluate one annotation of a function, so that another that cannot be resolved does not matter."""
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    alone = SimpleNamespace(__annotations__={"value": annotation})
    return get_type_hints(alone, scope, include_extras=True)["value"]


class _SortedSet(frozenset[object]):
    """In a key, a set must read the same in every process."""

    def __repr__(self) -> str:
        return repr(sorted(map(repr, self)))


class AnnotatedTaskType(TaskType):
    def read_annotations(self) -> tuple[dict[str, Conversion], bool]:
        """Return the conversions by name, and whether every annotation could be resolved."""
        written = {name: each.annotation for name, each in self.signature.parameters.items()}
        written[_RESULT] = self.signature.return_annotation
        conversions, is_complete = {}, True
        for name, annotation in written.items():
            if annotation is Parameter.empty:
                continue
            try:
                hint = resolved(annotation, self.function)
                conversion = Conversion.of(GenericAlias(list, hint) if name == self._rest else hint)
            except Exception:  # An annotation in quotes is any expression.
                conversion, is_complete = None, False
            if conversion:
                conversions[name] = conversion
        return conversions, is_complete

    @cached_property
    def _conversions(self) -> dict[str, Conversion]:
        """Read on first use, because an annotation may name a class further down in its module."""
        return self.read_annotations()[0]

    @cached_property
    def _of_other_names(self) -> Conversion | None:
        last = next(reversed(self.signature.parameters), "")
        return self._conversions.get(last) if self._takes_any_name else None

    def _conversion(self, argument: str) -> Conversion | None:
        return self._conversions.get(argument) if argument in self._allowed else self._of_other_names

    def stored_arguments(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        stored = dict(data)
        for name, value in data.items():
            is_default_none = value is None and self._defaults.get(name, ...) is None
            if (conversion := self._conversion(name)) and not is_default_none:
                stored[name] = conversion.dump(value, f"The argument {name!r} of {self.name}")
        return stored

    def encode(self, data: Any) -> str:
        return super().encode(self.stored_arguments(data) if isinstance(data, Mapping) else data)

    def check_stored(self, data: codec.Object) -> None:
        super().check_stored(data)
        self.stored_arguments(self.arguments_in(data))

    def arguments_in(self, data: codec.Object) -> codec.Object:
        return {
            name: conversion.load(value) if (conversion := self._conversion(name)) else value
            for name, value in data.items()
        }

    def key_arguments(self, data: codec.Object) -> codec.Object:
        arguments = super().key_arguments(data)
        sets = {name for name, value in arguments.items() if isinstance(value, set | frozenset)}
        return arguments | {name: _SortedSet(arguments[name]) for name in sets}

    def result_in(self, stored: Any) -> Any:
        conversion = self._conversions.get(_RESULT)
        return conversion.load(stored) if conversion else stored

    def call(self, data: codec.Object) -> Any:
        result = super().call(self.arguments_in(data))
        return self._awaited(result) if isinstance(result, CoroutineType) else self.stored_result(result)

    async def _awaited(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        return self.stored_result(await coroutine)

    def stored_result(self, result: Any) -> Any:
        """The work is done by now, so a result that JSON holds is kept whatever the annotation says."""
        conversion = self._conversions.get(_RESULT)
        return conversion.dump(result, "The result") if conversion and not is_plain(result) else result
