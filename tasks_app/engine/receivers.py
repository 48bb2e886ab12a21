"""The thread on which receivers hear of what the engine has committed.

A receiver is users' code and may take any time. On one of the engine's threads it would keep finished tasks
from being stored, dead processes from being rescued or schedules from firing.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from functools import cache

from django.db import close_old_connections

from tasks_app import conf, signals

# Receivers that stay slower than the tasks must slow the work down in the end, or they would fill the memory.
MAX_WAITING = 10_000
THREAD_NAME = "belfry-receivers"

logger = logging.getLogger("belfry")


class _Thread:
    """It sends signals one at a time, in the order of their commits."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1, THREAD_NAME)
        self._room = threading.Semaphore(MAX_WAITING)

    def hand_over(self, send: Callable[[], object]) -> None:
        self._room.acquire()
        self.executor.submit(self._run, copy_context().run, send)

    def _run(self, in_context: Callable[..., object], send: Callable[[], object]) -> None:
        try:
            in_context(send)
        finally:
            self._room.release()
            close_old_connections()


@cache
def _thread(pid: int) -> _Thread:
    return _Thread()


def _hand_over(send: Callable[[], object]) -> None:
    _thread(os.getpid()).hand_over(send)


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Within the block, Belfry's signals are left to the receivers' thread."""
    # A receiver may itself commit something. Its thread must not wait for room that only it can make.
    is_here = threading.current_thread().name.startswith(THREAD_NAME)
    outer = signals.sending.hand_over
    signals.sending.hand_over = None if is_here else _hand_over
    try:
        yield
    finally:
        signals.sending.hand_over = outer


def flush() -> None:
    """Before a process ends, give the signals that are still waiting a lock timeout to be received."""
    if _thread.cache_info().currsize:
        last = _thread(os.getpid()).executor.submit(close_old_connections)
        if wait([last], conf.LOCK_TIMEOUT.value).not_done:
            logger.warning("A receiver is still busy as its process ends. Later signals are not sent.")
