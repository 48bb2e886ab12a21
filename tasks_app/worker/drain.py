"""What a process does when the bell rings: claim, run and settle, until its turn is over."""

import logging
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from django.db import DEFAULT_DB_ALIAS, connections

from tasks_app.engine import claimed, db, wakeups
from tasks_app.engine.claim import Claimer
from tasks_app.engine.outcomes import Outcome
from tasks_app.worker.batch import Batch
from tasks_app.worker.board import STOP_SIGNAL, Board
from tasks_app.worker.capacity import Capacity, Durations
from tasks_app.worker.execute import Executor

PAUSE_WHEN_CONTENDED = 0.002

logger = logging.getLogger("belfry")


class Drainer:
    """Without a board that an upkeep watches, tasks run with no timeout and cannot be stopped."""

    def __init__(self, worker: str, board: Board | None = None, executor: type[Executor] = Executor) -> None:
        self._board = board or Board()
        self._claimer = Claimer(worker)
        self._durations, self._handled = Durations(), 0
        self._skew: float | None = None
        self._executor = executor(self._board)
        self._relief = ThreadPoolExecutor(1, "relief")
        if board:
            signal.signal(STOP_SIGNAL, self._executor.on_stop_signal)

    @staticmethod
    def of_this_process(worker: str, folder: Path) -> "Drainer":
        return _drainer(worker, folder, os.getpid())

    def drain(self, queue: str, seconds: float) -> bool:
        """Work on a queue for about that long, and return whether it may have more."""
        deadline = time.monotonic() + seconds
        try:
            while (endings := self.run_batch(queue)) is not None and time.monotonic() < deadline:
                if not endings:
                    time.sleep(PAUSE_WHEN_CONTENDED)
            self._skew = db.now().timestamp() - time.time()
            return endings is not None
        except db.OUTAGES as error:
            logger.warning("Cannot claim tasks, because the database is not available: %s", error)
        finally:
            _drop_stale_connections()
        return False

    def run_batch(self, queue: str) -> list[Outcome] | None:
        """Run one claim and return its outcomes, or None if the queue has nothing ready."""
        self._board.token = token = claimed.new_token()
        try:
            try:
                claim = self._claimer.claim(queue, token, Capacity(self._durations, self._handled))
            except db.OUTAGES:
                db.disconnect()  # It may only have gone stale while this process was idle.
                claim = self._claimer.claim(queue, token, Capacity(self._durations, self._handled))
            self._handled = claim.handled
            if not claim.tasks:
                return claim.ended if claim.more_waiting else None
            if claim.more_waiting:
                wakeups.ring(queue)
            self._skew = self._skew or db.persistently(db.now).timestamp() - time.time()
            endings = Batch(queue, claim, self._skew + time.time() - time.monotonic()).run(
                self._executor, self._relief
            )
        finally:
            self._board.token = 0  # From here on, upkeep rescues whatever the token still holds.
        self._durations.learn(endings)
        return claim.ended + endings


@lru_cache(maxsize=1)
def _drainer(worker: str, folder: Path, pid: int) -> Drainer:
    return Drainer(worker, Board.create(folder))


def _drop_stale_connections() -> None:
    """Treat a turn as Django treats a request, but keep the connection that the next claim needs."""
    for connection in connections.all(initialized_only=True):
        if connection.alias != DEFAULT_DB_ALIAS:
            connection.close_if_unusable_or_obsolete()
