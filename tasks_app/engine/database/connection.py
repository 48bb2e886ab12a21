"""The engine's own connections, which no task can touch and no silent server can hold for ever.

There are two ways to get one. `engine_connection` lends it, for `db.script_on`, and changes nothing else.
`engine_connection_as_default` also puts it in the place of Django's default connection on this thread, so
that `db.query`, `Model.objects` and `atomic` use it.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app import conf
from tasks_app.core import django_internals
from tasks_app.engine import receivers
from tasks_app.exceptions import BelfryError

# libpq's settings for noticing a host that has vanished. The project's own OPTIONS win.
KEEPALIVES = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 3, "keepalives_count": 3}
MAX_FOR_TASKS = 2
MAX_IDLE = MAX_FOR_TASKS + 2
LEAST_PATIENCE_SECONDS = 5  # Before a server that does not answer is hung up on.
HANG_UP_MEMORY_SECONDS = 600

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
        # What follows a commit may be users' code, such as a signal's receiver, which must not get this
        # connection. So when the commit comes, a callback is only noted, and its borrower runs it later.
        on_commit = wrapper.on_commit
        vars(wrapper)["on_commit"] = lambda func, robust=False: on_commit(partial(self._keep, func))

    def _keep(self, callback: Callable[[], object]) -> None:
        _after_commit[self.wrapper].append(callback)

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
        """Hang up on a silent server. Keepalives cannot tell when a proxy answers for one that is gone."""
        hang_ups: list[float] = []
        while True:
            time.sleep(1)
            # The statement may only be slow, so each hang-up doubles the time that the next one gets.
            hang_ups = [moment for moment in hang_ups if moment > time.monotonic() - HANG_UP_MEMORY_SECONDS]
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
_after_commit: WeakKeyDictionary[BaseDatabaseWrapper, list[Callable[[], object]]] = WeakKeyDictionary()
_inherited: list[_Pool] = []  # A child must neither use nor close its parent's connections.


def is_engine_connection(connection: BaseDatabaseWrapper) -> bool:
    return "on_commit" in vars(connection)


@contextmanager
def engine_connection(*, for_task: bool = False) -> Iterator[BaseDatabaseWrapper]:
    """Lend one for a block. Threads that ask `for_task` take turns, or hundreds would each open one."""
    with _pool.for_tasks if for_task else nullcontext():
        lent = _pool.take()
        try:
            yield lent.wrapper
        except BaseException as error:
            # It may be broken, or a signal's handler may have raised in the middle of a statement.
            if not isinstance(error, BelfryError):
                django_internals.force_close(lent.wrapper)
            raise
        finally:
            _pool.give_back(lent)


@contextmanager
def engine_connection_as_default(*, for_task: bool = False) -> Iterator[None]:
    """Within the block, this thread's default connection is one of the engine's. Run no task in it.

    What the block gives to `on_commit` runs after the block, when the thread has its own connection back.
    """
    theirs = connections[DEFAULT_DB_ALIAS]
    # SQLite has one writer. If this thread is in a transaction, a second connection would wait for it.
    if is_engine_connection(theirs) or (theirs.vendor == "sqlite" and theirs.in_atomic_block):
        yield
        return
    callbacks: list[Callable[[], object]] = []
    try:
        with engine_connection(for_task=for_task) as ours:
            try:
                _after_commit[ours] = callbacks
                connections[DEFAULT_DB_ALIAS] = ours
                yield
            finally:
                connections[DEFAULT_DB_ALIAS] = theirs
    finally:
        # A task's own thread can afford to wait for receivers. The engine's threads cannot.
        with nullcontext() if for_task or not callbacks else receivers.deferring_signals():
            for callback in callbacks:
                try:
                    callback()
                except Exception:
                    logger.exception("Something that follows a commit has failed.")


def close_idle() -> None:
    """For a process that is about to fork, or to end."""
    while _pool.idle:
        django_internals.force_close(_pool.idle.pop().wrapper)


def _start_afresh() -> None:
    global _pool
    _inherited.append(_pool)
    _pool = _Pool()


os.register_at_fork(after_in_child=_start_afresh)
