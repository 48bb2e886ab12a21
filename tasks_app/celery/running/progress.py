"""What a Celery task says with `update_state` is its progress, for the admin and for `updates()`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from tasks_app.celery import attempts, database
from tasks_app.core import celery_internals
from tasks_app.core.event_loops import is_on_event_loop
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.exceptions import InvalidInput

# The keys of `meta` that Celery's guide and the libraries for progress bars use.
DONE_KEYS = ("current", "done", "completed", "processed")
PERCENT_KEYS = ("percent", "progress")
TEXT_KEYS = ("description", "message", "status")


def update_state(
    update: Callable[..., Any],
    task: Any,
    task_id: str | None = None,
    state: str | None = None,
    meta: Any = None,
    **options: Any,
) -> Any:
    if (attempt := attempts.current.get()) and attempt.id == str(task_id or task.request.id):
        _note(attempt.claimed, state, meta if isinstance(meta, Mapping) else {"message": meta})
    store = partial(update, task, task_id, state, meta, **options)
    if celery_internals.borrowed_stack_key.get() and is_on_event_loop():
        # A result backend that uses the ORM would refuse to work on the thread of the event loop.
        return database.in_callers_transaction(store)
    return store()


def _note(task: ClaimedTask, state: str | None, meta: Mapping[Any, Any]) -> None:
    done, percent = _first(meta, DONE_KEYS, (int, float)), _first(meta, PERCENT_KEYS, (int, float))
    with suppress(InvalidInput):  # Celery takes any `meta`, so an odd one must not fail the task.
        if done is not None:
            task.progress(done, _first(meta, ("total",), (int, float)))
        elif percent is not None:
            task.progress(percent, _first(meta, ("total",), (int, float)) or 100)
    has_numbers = done is not None or percent is not None
    text = _first(meta, TEXT_KEYS, (str,)) or (None if has_numbers else state)
    if text and text != task.output:
        task.publish_output(str(text))


def _first(meta: Mapping[Any, Any], keys: tuple[str, ...], kinds: tuple[type, ...]) -> Any:
    return next((meta[key] for key in keys if isinstance(meta.get(key), kinds)), None)
