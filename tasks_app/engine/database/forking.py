"""Leaving no connection open in a process that may yet fork.

A project may enqueue a task or define a job while it is being imported. With `--preload`, gunicorn then forks
its workers. If our call had opened Django's connection, they would all share one socket, and read one
another's replies. So such a call gets a connection that is closed as it returns.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial, wraps
from typing import ParamSpec, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app.engine.database.connection import new_connection

P = ParamSpec("P")
T = TypeVar("T")

GUNICORNS_LOADER = ("gunicorn.util", "import_app")


def project_is_loading() -> bool:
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


def fork_safe(function: Callable[P, T]) -> Callable[P, T]:
    """While the project loads, make a temporary connection the default for the call, unless one is open."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        callers = connections[DEFAULT_DB_ALIAS]
        if callers.connection is None and _would_be_inherited(callers):
            return on_temporary_connection(partial(function, *args, **kwargs))
        return function(*args, **kwargs)

    return wrapper


def _would_be_inherited(callers: BaseDatabaseWrapper) -> bool:
    is_in_memory = callers.vendor == "sqlite" and callers.is_in_memory_db()  # type: ignore[attr-defined]
    return (
        callers.settings_dict["AUTOCOMMIT"]
        and not (callers.in_atomic_block or is_in_memory)
        and project_is_loading()
    )


def on_temporary_connection(action: Callable[[], T]) -> T:
    """Closing Django's own afterwards would not do: with a pool, its sessions and its threads would stay."""
    callers = connections[DEFAULT_DB_ALIAS]
    with closing(new_connection()) as temporary:
        connections[DEFAULT_DB_ALIAS] = temporary
        try:
            return action()
        finally:
            connections[DEFAULT_DB_ALIAS] = callers
