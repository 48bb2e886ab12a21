"""Which Celery calls are encrypted, and what must hold for them."""

from collections.abc import Iterator, Mapping
from typing import Any

from celery.backends.base import DisabledBackend

from tasks_app.api import context
from tasks_app.celery.signatures import FOLLOWER_OPTIONS
from tasks_app.core import celery_internals, registry
from tasks_app.exceptions import InvalidInput


def is_encrypted(name: str, options: Mapping[str, Any], body: Any) -> bool:
    """A message carries the arguments of all that follows it, so one encrypted signature decides for it."""
    args, kwargs, canvas = body
    if context.is_encrypted(_choice(name, options)):
        return True
    if name.startswith("celery.") and holds_encrypted([*args, *kwargs.values()]):
        return True  # Celery's own tasks, such as that of `chunks`, take signatures as their arguments.
    return any(canvas.values()) and holds_encrypted([*canvas.values()])


def holds_encrypted(value: Any) -> bool:
    """Whether a signature, or any in a list or a canvas of them, asks for encryption."""
    return any(_choice(each["task"], each.get("options") or {}) for each in _signatures_in(value))


def _choice(name: str, options: Mapping[str, Any]) -> bool | None:
    if (chosen := options.get("encrypt")) is not None:
        return bool(chosen)
    known = registry.lookup(name)
    return known.options.encrypt if known else None


def _signatures_in(value: Any) -> Iterator[Mapping[str, Any]]:
    unvisited = [value]
    while unvisited:
        value = unvisited.pop()
        if isinstance(value, list | tuple):
            # A group keeps a generator in a lazy list, and `+=` would turn ours into one too.
            unvisited.extend(value)
        elif isinstance(value, dict) and "subtask_type" in value and isinstance(value.get("task"), str):
            yield value
            options = value.get("options") or {}
            unvisited += [options[name] for name in FOLLOWER_OPTIONS if name in options]
            if value["task"].startswith("celery."):
                unvisited += (value.get("kwargs") or {}).values()


def check_backend(task: Any, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> None:
    """Refuse a call whose result or error a result backend of the project's own would keep readable."""
    if isinstance(task.backend, celery_internals.ResultStore | DisabledBackend):
        return
    if canvas.get("chord") or not headers.get("ignore_result") or task.store_errors_even_if_ignored:
        raise InvalidInput(
            f"This call of {task.name} is encrypted, but the result backend would store its result as it is. "
            "Use the result backend 'belfry', or give the task ignore_result=True and keep it out of chords."
        )


def not_for_broker(name: str, why: object = "") -> InvalidInput:
    reason = why or "It is not durable, or the database cannot take it from this caller."
    return InvalidInput(f"This call of {name} is encrypted, so it cannot go to the broker. {reason}")
