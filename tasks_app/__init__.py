"""Belfry: a durable task queue and job scheduler for Django, run by Celery."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kombu.transport import TRANSPORT_ALIASES

from tasks_app.exceptions import (
    BelfryError,
    Fail,
    InvalidInput,
    LimitReached,
    MissingKey,
    NotFound,
    NotSetUp,
    Retry,
    TaskCancelled,
    TaskFailed,
    WaitTimeout,
    WrongState,
)

if TYPE_CHECKING:
    from tasks_app.api.backlog import backlog
    from tasks_app.api.context import current_task
    from tasks_app.api.handles import TaskHandle
    from tasks_app.api.middleware import Middleware
    from tasks_app.api.resources import resource
    from tasks_app.api.tasks import Task, task
    from tasks_app.batches.batch import Batch
    from tasks_app.celery.canvases.handle import Canvas
    from tasks_app.core.limits import Concurrency, Rate
    from tasks_app.retention.erasing import erase

__all__ = [
    "Batch",
    "BelfryError",
    "Canvas",
    "Concurrency",
    "Fail",
    "InvalidInput",
    "LimitReached",
    "Middleware",
    "MissingKey",
    "NotFound",
    "NotSetUp",
    "Rate",
    "Retry",
    "Task",
    "TaskCancelled",
    "TaskFailed",
    "TaskHandle",
    "WaitTimeout",
    "WrongState",
    "backlog",
    "current_task",
    "erase",
    "resource",
    "task",
]

# Here and not in `patches`, because `celery inspect` and `celery flower` connect without setting Django up.
# They do import this package, for its entry point among Celery's commands.
TRANSPORT_ALIASES["belfry"] = "tasks_app.broker.transport:Transport"

# Django imports this package before models can load, so whatever needs them is imported on first use.
_HOMES = {
    "Batch": "batches.batch",
    "Canvas": "celery.canvases.handle",
    "Concurrency": "core.limits",
    "Rate": "core.limits",
    "Task": "api.tasks",
    "task": "api.tasks",
    "TaskHandle": "api.handles",
    "backlog": "api.backlog",
    "current_task": "api.context",
    "erase": "retention.erasing",
    "resource": "api.resources",
    "Middleware": "api.middleware",
}


def __getattr__(name: str) -> Any:
    if name in ("jobs", "scheduler_db"):
        return import_module(f"{__name__}.{name}")
    if name == "app":  # Where `celery -A tasks_app` looks.
        return import_module(f"{__name__}.celery.default_app").for_commands()
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
