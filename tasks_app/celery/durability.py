"""Which of Celery's calls are stored as tasks, and which are left to the broker."""

from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any
from weakref import WeakSet

import celery

from tasks_app import conf
from tasks_app.core import celery_internals, django_internals

is_asked_by_test = False  # Within `testing.storing_celery_calls`.
_apps_found_on: WeakSet[Any] = WeakSet()


def is_off_for_tests(app: Any) -> bool:
    """A test suite with a broker in memory may have no database."""
    if _is_in_unaware_test() and not has_no_broker(app):
        return True
    return conf.DURABLE_CELERY.value is None and _has_memory_broker(app)


def _is_in_unaware_test() -> bool:
    """A project's tests count queries, forbid the database and mock the broker as they did without Belfry."""
    return django_internals.is_under_test() and not (is_asked_by_test or conf.DURABLE_CELERY.value is True)


def is_on(app: Any) -> bool:
    """Whether any of an app's calls are stored."""
    if _is_in_unaware_test() and not has_no_broker(app):
        return False
    chosen = conf.DURABLE_CELERY.value
    if chosen is None and (_has_memory_broker(app) or app.conf.task_always_eager):
        return False
    return (
        chosen is not False and chosen != [] and _broker_of(app) == _broker_of(celery_internals.project_app())
    )


def is_still_on(app: Any) -> bool:
    """Celery takes long to read a setting. Only tests switch storing off for an app that has had it on."""
    if app in _apps_found_on and not django_internals.is_under_test():
        return True
    if found := is_on(app):
        _apps_found_on.add(app)
    return found


def is_durable(task: Any, chosen_for_call: bool | None = None) -> bool:
    if task.Strategy != celery.Task.Strategy:  # It wants the broker's messages, as to gather them in batches.
        return False
    if (chosen := getattr(task, "durable", None) if chosen_for_call is None else chosen_for_call) is not None:
        return bool(chosen)
    patterns = conf.DURABLE_CELERY.value
    return not isinstance(patterns, list) or any(fnmatchcase(task.name, pattern) for pattern in patterns)


def is_to_own_broker(connection: Any, app: Any) -> bool:
    return _address(connection) in _addresses_of(app)


@lru_cache(maxsize=8)
def _broker_of(app: Any) -> tuple[object, ...]:
    """A clone has the transport's default host and port filled in, as the connections of the pool do."""
    return _address(app.connection_for_write().clone())


@lru_cache(maxsize=8)
def _addresses_of(app: Any) -> set[tuple[object, ...]]:
    """A caller may also bring a connection that it has made from the app's URL."""
    return {_broker_of(app), _address(app.connection_for_write())}


def _address(connection: Any) -> tuple[object, ...]:
    return tuple(connection.alt) or (connection.hostname, connection.port, connection.virtual_host)


@lru_cache(maxsize=8)
def _has_memory_broker(app: Any) -> bool:
    return bool(app.connection_for_write().transport_cls == "memory")


@lru_cache(maxsize=8)
def has_no_broker(app: Any) -> bool:
    return bool(app.connection_for_write().transport_cls == "belfry")
