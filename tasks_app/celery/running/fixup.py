"""Celery's Django fixup closes the database connections around each task. Belfry's attempts keep theirs."""

from collections.abc import Callable
from typing import Any

from tasks_app.celery import attempts


def close_database(close: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Belfry looks after the connections around its tasks, and an atomic task's must stay open."""
    if attempts.current.get() is None:
        close(*args, **kwargs)
