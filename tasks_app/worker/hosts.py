"""How each of Celery's pools gives a `Loop` its thread, and gets it back for the broker's messages."""

import gc
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from celery.signals import worker_process_shutdown

from tasks_app.celery.running import workers
from tasks_app.core import registry
from tasks_app.engine import receivers
from tasks_app.engine.database import connection, db
from tasks_app.engine.publisher import publisher
from tasks_app.engine.rings import wakeups
from tasks_app.worker import event_loop
from tasks_app.worker.board import STOP_SIGNAL, Board, ProcessRows
from tasks_app.worker.loop import Host, Loop
from tasks_app.worker.pipes import is_readable
from tasks_app.worker.pool_internals import EX_RECYCLE, JobPipe, PoolSettings
from tasks_app.worker.runners import ConcurrentRunners

RSS_BYTES = 1 if sys.platform == "darwin" else 1024
# How long a process with a backlog waits for a message that the main process has announced.
OFFER_SECONDS = 0.01


@contextmanager
def open_loop(
    board: Board, host: Host, make_runners: Callable[[ProcessRows], ConcurrentRunners] = ConcurrentRunners
) -> Iterator[Loop]:
    """Give this process its loop, on the thread that will run it."""
    loop = Loop(board, host, make_runners)

    def is_stopping() -> bool:
        return bool(board.stopping or loop.is_over)

    if threading.current_thread() is threading.main_thread():
        signal.signal(STOP_SIGNAL, lambda *_: loop.main.interrupt_if_ordered())
    db.stop_checks.append(is_stopping)
    wakeups.local_listeners.append(loop.hear)
    try:
        yield loop
    finally:
        wakeups.local_listeners.remove(loop.hear)
        loop.finish()
        db.stop_checks.remove(is_stopping)


def close_process() -> None:
    receivers.flush()
    event_loop.close()
    publisher.flush()
    connection.close_idle()


class PoolProcess(Host):
    """A process of the prefork pool, which runs the loop for as long as it would wait for a message.

    Celery takes it for idle meanwhile. So the process keeps a lock on the board, and frees that only while
    it waits. The main process writes a message only to a process whose lock it has got (see `bootsteps`).
    """

    def __init__(self, board: Board, settings: PoolSettings, jobs: JobPipe) -> None:
        self._board, self._settings, self._jobs = board, settings, jobs
        self._pid = os.getpid()
        self._messages = 0
        self._is_leaving = False
        registry.discover()
        workers.join_pool_process(board.hostname, settings.time_limit, settings.soft_time_limit)
        board.occupy()
        self._opening = open_loop(board, self)
        self._loop = self._opening.__enter__()
        worker_process_shutdown.connect(self._close, weak=False)
        gc.freeze()  # Thousands of runners set off full collections, which need not walk through Django.

    def next_job(self) -> Any:
        """Stands in for the pool's own wait. With None, the pool asks again."""
        with self._leaving_in_order():
            # A new process is idle for a moment before it takes its lock, and the main process may write a
            # message to it then. If we ran the loop first, that message would wait behind a stored task.
            if self._jobs.is_shared or not is_readable(self._jobs.descriptor):
                self._loop.run()
        if self._loop.is_over:
            sys.exit(EX_RECYCLE)
        # Without an event loop, the pool has one pipe for all. Another process may have been quicker.
        with self._board.reading_jobs(self._jobs.is_shared):
            if not is_readable(self._jobs.descriptor):
                return None
            self._messages += 1
            return self._jobs.receive()

    def needs_thread(self) -> bool:
        return bool(self._board.messages_wait) or is_readable(self._jobs.descriptor)

    def offer_thread(self, sleep: Callable[..., None] | None) -> bool:
        if sleep or self._board.messages_wait:
            with self._board.vacated():
                if sleep:
                    sleep(self._jobs.descriptor)
                else:
                    is_readable(self._jobs.descriptor, within=OFFER_SECONDS)
        return is_readable(self._jobs.descriptor)

    def is_over(self, started: int) -> bool:
        if self._is_leaving or self._jobs.must_restart():
            return True
        most_tasks, most_kilobytes = self._settings.most_tasks, self._settings.most_kilobytes
        # As in Celery, a process that is too big from its start still runs one task.
        if not (most_tasks or most_kilobytes) or not (started or self._messages):
            return False
        return self.tasks_left(started) <= 0 or self._is_too_big()

    def tasks_left(self, started: int) -> float:
        most = self._settings.most_tasks
        return most - started - self._messages if most else super().tasks_left(started)

    def _is_too_big(self) -> bool:
        most = self._settings.most_kilobytes
        return bool(most and resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_BYTES > 1024 * most)

    @contextmanager
    def _leaving_in_order(self) -> Iterator[None]:
        """Celery's handler for SIGTERM would end the process between any two steps, settled or not."""
        earlier = signal.signal(signal.SIGTERM, self._leave)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, earlier)

    def _leave(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A task has forked, and now ends its child.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._is_leaving = True
        self._loop.wake()

    def _close(self, **_: object) -> None:
        """The pool may end the process after a message, while shell steps still run beside it."""
        self._is_leaving = True
        self._opening.__exit__(None, None, None)
        close_process()


class OwnThread(Host):
    """Beside a pool of threads or greenlets, the loop has a thread to itself and runs no task on it."""

    def __init__(self, board: Board) -> None:
        self._board = board

    def is_over(self, started: int) -> bool:
        return bool(self._board.stopping)


class Solo(Host):
    """The solo pool's one thread also reads from the broker, so it is needed back after each claim."""

    def needs_thread(self) -> bool:
        return True

    def offer_thread(self, sleep: Callable[..., None] | None) -> bool:
        return True


class UntilIdle(Host):
    """For a process that is no worker, and runs only what is due."""

    def __init__(self, board: Board) -> None:
        self._board = board

    def offer_thread(self, sleep: Callable[..., None] | None) -> bool:
        if sleep and not self._board.holds_tasks(os.getpid()):
            return True
        return super().offer_thread(sleep)
