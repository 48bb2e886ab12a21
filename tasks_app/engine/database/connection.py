"""The engine's own connections, which no task can touch and no silent server can hold for ever."""

import inspect
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from contextvars import copy_context
from functools import partial, wraps
from typing import ParamSpec, TypeVar
from weakref import WeakSet

from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app import conf
from tasks_app.core import django_internals
from tasks_app.engine import receivers

T = TypeVar("T")

# libpq's settings for noticing a host that has vanished. The project's own OPTIONS win.
KEEPALIVES = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 3, "keepalives_count": 3}
MAX_FOR_TASKS = 2
MAX_IDLE = MAX_FOR_TASKS + 2
LEAST_PATIENCE_SECONDS = 5
FORGIVE_SECONDS = 600

logger = logging.getLogger("belfry")


def new_connection() -> BaseDatabaseWrapper:
    """Return one for the engine, which Django neither pools nor closes. It connects at its first use."""
    wrapper = connections.create_connection(DEFAULT_DB_ALIAS)
    options = {name: value for name, value in wrapper.settings_dict["OPTIONS"].items() if name != "pool"}
    wrapper.settings_dict = {
        **wrapper.settings_dict,
        "OPTIONS": KEEPALIVES | options if wrapper.vendor == "postgresql" else options,
        "AUTOCOMMIT": True,
        "CONN_MAX_AGE": None,
        "CONN_HEALTH_CHECKS": False,
    }
    wrapper.inc_thread_sharing()
    return wrapper


class _Connection:
    def __init__(self) -> None:
        self.wrapper = wrapper = new_connection()
        self.calls = django_internals.DriverCalls.of(wrapper)
        self.last_call = self.silent_seconds = 0
        # What follows a commit may be users' code, such as a signal's receiver, so it gets their connection.
        self.committed: list[Callable[[], object]] = []
        on_commit = wrapper.on_commit
        vars(wrapper)["on_commit"] = lambda func, robust=False: on_commit(partial(self._keep, func))

    def _keep(self, callback: Callable[[], object]) -> None:
        self.committed.append(callback)

    def hang_up(self) -> None:
        """Make the call that is waiting fail. Closing the connection would wait for that very call."""
        with suppress(Exception), socket.socket(fileno=os.dup(self.wrapper.connection.fileno())) as line:
            line.shutdown(socket.SHUT_RDWR)


class _Pool:
    def __init__(self) -> None:
        self.idle: list[_Connection] = []
        self.for_tasks = threading.Semaphore(MAX_FOR_TASKS)
        self._all: WeakSet[_Connection] = WeakSet()
        self._lock = threading.Lock()
        self._watchdog: threading.Thread | None = None

    def take(self) -> _Connection:
        with self._lock:
            if self.idle:
                return self.idle.pop()
            self._all.add(connection := _Connection())
            if self._watchdog is None and connection.wrapper.vendor == "postgresql":
                self._watchdog = threading.Thread(target=self._watch, name="belfry-connections", daemon=True)
                self._watchdog.start()
            return connection

    def give_back(self, connection: _Connection) -> None:
        if len(self.idle) >= MAX_IDLE or connection.wrapper.in_atomic_block:
            django_internals.force_close(connection.wrapper)
        else:
            self.idle.append(connection)

    def _watch(self) -> None:
        """Keepalives cannot tell when a proxy still answers for a server that is gone."""
        hang_ups: list[float] = []
        while True:
            time.sleep(1)
            # The statement may only be slow, so each hang-up doubles the time that the next one gets.
            hang_ups = [moment for moment in hang_ups if moment > time.monotonic() - FORGIVE_SECONDS]
            patience = max(conf.LOCK_TIMEOUT.value / 2, LEAST_PATIENCE_SECONDS) * 2 ** len(hang_ups)
            with self._lock:
                watched = list(self._all)
            for each in watched:
                is_silent = each.calls.depth and each.calls.count == each.last_call
                each.last_call, each.silent_seconds = each.calls.count, is_silent and each.silent_seconds + 1
            if silent := [each for each in watched if each.silent_seconds >= patience]:
                logger.warning("The database has not answered for %.0f s. Connecting again.", patience)
                hang_ups.append(time.monotonic())
                for each in silent + self.idle:
                    each.hang_up()


_pool = _Pool()
_inherited: list[_Pool] = []  # A child must neither use nor close its parent's connections.


def is_engine_connection(connection: BaseDatabaseWrapper) -> bool:
    return "on_commit" in vars(connection)


@contextmanager
def engine_connection_as_default(*, for_task: bool = False) -> Iterator[None]:
    """Within the block, this thread's default connection is one of the engine's. Run no task in it.

    What is done `for_task` takes turns, or hundreds of threads would each open one.
    """
    theirs = connections[DEFAULT_DB_ALIAS]
    # SQLite has one writer, so another connection would wait for this very thread.
    if is_engine_connection(theirs) or (theirs.vendor == "sqlite" and theirs.in_atomic_block):
        yield
        return
    callbacks: list[Callable[[], object]] = []
    try:
        with _pool.for_tasks if for_task else nullcontext():
            ours = _pool.take()
            try:
                connections[DEFAULT_DB_ALIAS], ours.committed = ours.wrapper, callbacks
                yield
            # It may be broken, or a signal may have struck in the middle of a statement.
            except (Error, KeyboardInterrupt, SystemExit):
                django_internals.force_close(ours.wrapper)
                raise
            finally:
                connections[DEFAULT_DB_ALIAS] = theirs
                _pool.give_back(ours)
    finally:
        # A task's own thread can afford to wait for receivers. The engine's threads cannot.
        with nullcontext() if for_task or not callbacks else receivers.deferring_signals():
            for callback in callbacks:
                try:
                    callback()
                except Exception:
                    logger.exception("Something that follows a commit has failed.")


def on_own_connection(action: Callable[[BaseDatabaseWrapper], T], *, for_task: bool = False) -> T:
    """For one statement of a hot path, which would spend as long on becoming the default connection."""
    if for_task:
        with _pool.for_tasks:
            return on_own_connection(action)
    ours = _pool.take()
    try:
        return action(ours.wrapper)
    except BaseException:
        django_internals.force_close(ours.wrapper)
        raise
    finally:
        _pool.give_back(ours)


def close_idle() -> None:
    """For a process that is about to fork, or to end."""
    while _pool.idle:
        django_internals.force_close(_pool.idle.pop().wrapper)


def _start_afresh() -> None:
    global _pool
    _inherited.append(_pool)
    _pool = _Pool()


os.register_at_fork(after_in_child=_start_afresh)


P = ParamSpec("P")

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
        callers.settings_dict["AUTOCOMMIT"]
        and not (callers.in_atomic_block or is_in_memory)
        and project_is_loading()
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


def on_temporary_thread(action: Callable[[], T]) -> T:
    """For a coroutine, on whose thread Django refuses queries."""
    with ThreadPoolExecutor(1, "belfry-calls") as thread:
        return thread.submit(copy_context().run, _on_passing_connection, action).result()
