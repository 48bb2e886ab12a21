"""The beginning and the end of a turn in a process: finding its runner, its signals, and when it must end."""

import gc
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from types import FrameType

from celery.signals import worker_process_shutdown

from tasks_app.celery import workers
from tasks_app.core import registry
from tasks_app.engine import connection, db, receivers
from tasks_app.engine.publisher import publisher
from tasks_app.worker import event_loop, events
from tasks_app.worker.board import STOP_SIGNAL, boards
from tasks_app.worker.pool_internals import EX_RECYCLE
from tasks_app.worker.runner import Runner

RSS_BYTES = 1 if sys.platform == "darwin" else 1024

logger = logging.getLogger("belfry")


@dataclass(frozen=True)
class Settings:
    """What a process must know of its worker. A spawned one has inherited none of it."""

    worker_id: str
    hostname: str
    time_limit: float | None = None
    soft_time_limit: float | None = None
    is_pool_process: bool = False
    most_tasks: int | None = None  # In the life of a pool process, like the kilobytes.
    most_kilobytes: int | None = None


@dataclass(frozen=True)
class Turn:
    settings: Settings
    queue: str
    seconds: float
    with_celery_calls: bool
    is_served: bool  # Remote control may have taken the queue away since it rang.
    is_monitored: bool

    def take_with(self, runner: Runner) -> list[str]:
        """Return the queues that may have more."""
        if not self.is_served:
            return []
        events.speak_as(self.settings.hostname if self.is_monitored else None)
        try:
            return runner.take_turn(self.queue, self.seconds, with_celery_calls=self.with_celery_calls)
        except Exception:
            logger.exception("Cannot work on the queue %s.", self.queue)
            return []


def take(turn: Turn) -> list[str]:
    """Runs in a pool process, or with the solo pool in the worker's own."""
    runner = runner_for(turn.settings, os.getpid())
    if not turn.settings.is_pool_process:
        return turn.take_with(runner)
    with _leaving_in_order(runner):
        more = turn.take_with(runner)
    if runner.is_spent:
        sys.exit(EX_RECYCLE)
    return more


@cache
def runner_for(settings: Settings, pid: int) -> Runner:
    def is_too_big() -> bool:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_BYTES
        return peak > 1024 * (settings.most_kilobytes or 0)

    if settings.is_pool_process:
        registry.discover()
        workers.join_pool_process(settings.hostname, settings.time_limit, settings.soft_time_limit)
        worker_process_shutdown.connect(close_process)
        gc.freeze()  # Thousands of slots set off full collections, which need not walk through Django.
    board = boards[settings.worker_id]
    runner = Runner(
        settings.worker_id, board, settings.most_tasks, is_too_big if settings.most_kilobytes else None
    )
    db.stop_checks.append(lambda: bool(board.stopping or runner.is_leaving))
    if threading.current_thread() is threading.main_thread():
        signal.signal(STOP_SIGNAL, lambda *_: runner.main.obey())
    return runner


def close_process(**_: object) -> None:
    receivers.flush()
    event_loop.close()
    publisher.flush()
    connection.close_idle()


@contextmanager
def _leaving_in_order(runner: Runner) -> Iterator[None]:
    """Celery's handler for SIGTERM would end a pool process between any two steps, settled or not."""
    pid = os.getpid()

    def leave(number: int, frame: FrameType | None) -> None:
        if os.getpid() != pid:  # A task has forked, and now ends its child.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        runner.is_leaving = True

    earlier = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
