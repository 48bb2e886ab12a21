"""Calls that are made while the project loads, as from `wsgi.py` or an app factory.

A web server may fork after that, and some do it without running Python's hooks for forks. Its processes would
then share whatever such a call has left open: a database session, a socket, or a lock that a thread held.
"""

import inspect
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app.engine.connection import new_connection

P = ParamSpec("P")
T = TypeVar("T")

GUNICORNS_LOADER = ("gunicorn.util", "import_app")


def is_loading() -> bool:
    """Whether a module is being imported, or a server that has yet to fork is calling an app factory.

    It walks the stack, so ask only before opening something.
    """
    if _is_uwsgi_master():
        return True
    frame = inspect.currentframe()
    while frame is not None:
        caller, module, function = frame.f_back, frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == GUNICORNS_LOADER:
            return True
        is_module = function == "<module>" and module != "__main__"
        # uWSGI and mod_wsgi run the file from C. Code that a shell runs with `exec` has neither caller.
        if is_module and (caller is None or caller.f_globals.get("__name__") == "importlib._bootstrap"):
            return True
        frame = caller
    return False


def _is_uwsgi_master() -> bool:
    """The module exists only inside uWSGI, which numbers its workers and mules from 1 as it forks them."""
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and uwsgi.worker_id() == uwsgi.mule_id() == 0


def leaves_no_session(function: Callable[P, T]) -> Callable[P, T]:
    """Have it use a passing connection, if it would open the caller's while the project loads."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        callers = connections[DEFAULT_DB_ALIAS]
        if callers.connection is None and _can_pass(callers):
            return _on_passing_connection(partial(function, *args, **kwargs))
        return function(*args, **kwargs)

    return wrapper


def _can_pass(callers: BaseDatabaseWrapper) -> bool:
    is_in_memory = callers.vendor == "sqlite" and callers.is_in_memory_db()  # type: ignore[attr-defined]
    return (
        callers.settings_dict["AUTOCOMMIT"] and not (callers.in_atomic_block or is_in_memory) and is_loading()
    )


def _on_passing_connection(action: Callable[[], T]) -> T:
    """Closing Django's own would not do: with a pool, its sessions and its threads would stay."""
    callers = connections[DEFAULT_DB_ALIAS]
    with closing(new_connection()) as passing:
        connections[DEFAULT_DB_ALIAS] = passing
        try:
            return action()
        finally:
            connections[DEFAULT_DB_ALIAS] = callers


def on_passing_thread(action: Callable[[], T]) -> T:
    """For a coroutine, on whose thread Django refuses queries."""
    with ThreadPoolExecutor(1, "belfry-calls") as thread:
        return thread.submit(copy_context().run, _on_passing_connection, action).result()
