"""What Belfry's result backend stores of a call's arguments, which is no more than pages show."""

from typing import Any

from tasks_app.celery import attempts, database
from tasks_app.celery.messages import NO_REPRS, described, hides_arguments
from tasks_app.celery.routes import app
from tasks_app.core import codec, masking
from tasks_app.models import TaskRun


def of_retry(error: Any, traceback: str | None) -> tuple[Any, str | None]:
    """Return the encoded error of an attempt that another follows, without the secrets that it repeats."""
    if not ((attempt := attempts.current.get()) and masking.may_hold_secrets(attempt.claimed.data)):
        return error, traceback
    arguments = attempt.claimed.inputs
    if isinstance(error, dict):  # Under pickle it is the exception itself.
        error = {**error, "exc_message": masking.masked_value(described(error.get("exc_message")), arguments)}
    return error, traceback and masking.masked_repeats(traceback, arguments)


def shown_arguments(request: Any) -> codec.Object:
    """Return the `args` and `kwargs` for `result_extended`. A hidden part is the text that hides it."""
    task_type = getattr(request, "task", None) or ""
    args, kwargs = getattr(request, "args", None), getattr(request, "kwargs", None)
    if not (args or kwargs):
        return {}
    args, kwargs = [*map(described, args or ())], {k: described(v) for k, v in (kwargs or {}).items()}
    call = {
        "args": masking.masked_by_position(task_type, args),
        "kwargs": masking.masked(masking.named(task_type, kwargs)),
    }
    # In this form, each argument that came by position is under its parameter's name.
    by_name = masking.arguments_json(task_type, {"__celery__": {"args": args}, **kwargs})
    shown: codec.Object = codec.untagged(masking.masked_value(call | _hidden(request, task_type), by_name))
    return shown


def _hidden(request: Any, task_type: str) -> dict[str, str]:
    blanks = {name.removesuffix("repr"): text for name, text in NO_REPRS.items()}
    if (headers := _stored_headers(str(request.id))) is None:  # It came through the broker.
        task = app.tasks.get(task_type)
        return blanks if task and hides_arguments(task.serializer) else {}
    hidden = {name: text for name, text in blanks.items() if getattr(request, f"{name}repr", None) == text}
    # Not from the request, since Celery forgets the caller's own texts at a retry.
    if isinstance(chosen := headers.get(masking.SHOWN_HEADER), dict):
        hidden |= {name: chosen[name] for name in blanks if isinstance(chosen.get(name), str)}
    return hidden


def _stored_headers(task_id: str) -> codec.Object | None:
    if (attempt := attempts.current.get()) and attempt.id == task_id:
        return attempt.claimed.headers
    runs = TaskRun.objects.filter(external_id=task_id).values_list("headers", flat=True)
    return database.outside_task_transaction(runs.last)
