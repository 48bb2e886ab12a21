"""Celery's soft time limit for one task. The pool's own times only the broker's messages."""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FrameType

from celery.exceptions import SoftTimeLimitExceeded
from greenlet import getcurrent

from tasks_app.celery.running.coroutines import Tracing


class _Alarm:
    """One lasting thread, which a quick task need not even wake."""

    def __init__(self) -> None:
        self.deadline = self._wakes_at = math.inf
        self._earlier = threading.Event()
        threading.Thread(target=self._watch, name="soft-limits", daemon=True).start()

    def set(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        if self.deadline < self._wakes_at:
            self._earlier.set()

    def _watch(self) -> None:
        rung_for = None
        while True:
            self._wakes_at = math.inf
            self._earlier.clear()
            deadline = math.inf if self.deadline == rung_for else self.deadline
            if (left := deadline - time.monotonic()) > 0:
                self._wakes_at = deadline
                self._earlier.wait(min(left, threading.TIMEOUT_MAX))
            else:
                rung_for = deadline
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)


@lru_cache(maxsize=1)
def _alarm(pid: int) -> _Alarm:
    return _Alarm()


@contextmanager
def soft_time_limit(seconds: float, on_timeout: Callable[[], None]) -> Iterator[None]:
    """Raise SoftTimeLimitExceeded in the block after that long.

    As in Celery, a function gets it only on the main thread. A coroutine gets it where it waits.
    """
    if isinstance(tracing := getcurrent(), Tracing):
        tracing.soft_limit = seconds, on_timeout
        yield
        return
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    alarm = _alarm(os.getpid())

    def interrupt(signal_number: int, frame: FrameType | None) -> None:
        if time.monotonic() >= alarm.deadline:
            on_timeout()
            raise SoftTimeLimitExceeded

    # It stays in place, since the signal of a task that has just ended may still be on its way.
    signal.signal(signal.SIGUSR1, interrupt)
    alarm.set(seconds)
    try:
        yield
    finally:
        alarm.deadline = math.inf
