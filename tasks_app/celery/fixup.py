"""Celery's Django fixup closes connections around each task. Belfry's attempts need less of that."""

from collections.abc import Callable
from typing import Any

from django.core.cache import CacheHandler, caches

from tasks_app.celery import attempts
from tasks_app.core import celery_internals

_has_caches = bool(caches.all(initialized_only=True))


def _close_database(close: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Belfry looks after the connections around its tasks, and an atomic task's must stay open."""
    if attempts.current.get() is None:
        close(*args, **kwargs)


def _close_caches(close: Callable[..., Any], fixup: Any) -> None:
    """Finding out that this thread has none would take a tenth of a quick task's time."""
    if _has_caches:
        close(fixup)


def _open_cache(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    global _has_caches
    _has_caches = True
    return create(*args, **kwargs)


celery_internals.around_closing(_close_database, _close_caches)
celery_internals.wrap(CacheHandler, "create_connection", _open_cache)
