"""Upkeep's eye on the processes of its own worker. It needs no database, so no outage stops it."""

import logging
import threading
import time
from contextlib import suppress

import psutil

from tasks_app import conf
from tasks_app.worker.board import AT_MOST_ONCE, STOP_SIGNAL, Board, ProcessRows, Reason, Running, Stopping

STALLED_SECONDS = 1.0

logger = logging.getLogger("belfry")


class Watched:
    def __init__(self, rows: ProcessRows, *, is_expendable: bool) -> None:
        self.rows = rows
        self._is_expendable = is_expendable
        self._process: psutil.Process | None = None
        self._grace_ends: dict[tuple[int, int], float] = {}
        self._reported: set[Running] = set()
        self._frozen_since: float | None = None
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(rows.pid)

    def look(self, stopping: int) -> None:
        now, running = time.monotonic(), self.rows.running()
        for task in running:
            if stopping == Stopping.COLD:
                self.stop(task, Reason.SHUTDOWN)
            elif 0 < task.deadline < now:
                self.stop(task, Reason.TIMEOUT)
        if self._grace_ends:
            self._deal_with_stuck(running, now)
        is_frozen = False
        with suppress(psutil.NoSuchProcess):
            is_frozen = self._process is not None and self._process.status() == psutil.STATUS_STOPPED
        self._frozen_since = (self._frozen_since or now) if is_frozen else None
        if self._frozen_since and now - self._frozen_since > conf.LOCK_TIMEOUT.value:
            self.kill("it is frozen")

    def stop(self, task: Running, reason: Reason) -> None:
        """Interrupt a task if it is still running."""
        if (task.token, task.id) not in self._grace_ends:
            self._grace_ends[task.token, task.id] = time.monotonic() + conf.STOP_GRACE.value
            self.rows.row(task.row_number).order_stop(task, reason)
            self.rows.orders = time.monotonic_ns()
            if task.row_number == 0 and self._process:
                with suppress(psutil.NoSuchProcess):
                    self._process.send_signal(STOP_SIGNAL)

    def kill(self, why: str) -> None:
        if self._process:
            logger.warning("Killing process %s: %s.", self._process.pid, why)
            with suppress(psutil.NoSuchProcess):
                self._process.kill()

    def _deal_with_stuck(self, running: list[Running], now: float) -> None:
        """The process then lets its other tasks end, and ends itself. It is killed only if they cannot."""
        for key in self._grace_ends.keys() - {(task.token, task.id) for task in running}:
            if self._grace_ends[key] < now:
                del self._grace_ends[key]
        stuck = [task for task in running if self._grace_ends.get((task.token, task.id), now) < now]
        self.rows.stuck = len(stuck) if self._is_expendable else 0
        for task in stuck:
            if task not in self._reported:
                logger.warning("Task %s has not stopped. It keeps its lock for as long as it runs.", task.id)
        self._reported = {*stuck}
        is_stalled = now - self.rows.pulse / 1000 > STALLED_SECONDS
        if (
            self.rows.stuck
            and is_stalled
            and not any(task.traits & AT_MOST_ONCE for task in {*running} - {*stuck})
        ):
            self.kill(f"task {stuck[0].id} did not stop when it was told to")


class Watchdog:
    """One thread calls `look`. Another reads `living` and deals with the `dead`."""

    def __init__(self, board: Board, spared_pid: int | None = None) -> None:
        self._board = board
        self._spared_pid = spared_pid
        self._lock = threading.Lock()
        self._living: dict[int, Watched] = {}
        self._dead: dict[int, Watched] = {}

    def look(self) -> bool:
        """Look at every process, and return whether one has just died with a claim in hand."""
        casualty = False
        for watched in self.living():
            if not self._board.is_alive(watched.rows):
                casualty |= bool(watched.rows.token_prefix)
                with self._lock:
                    self._dead[watched.rows.index] = self._living.pop(watched.rows.index)
            elif watched.rows.token_prefix or watched.rows.stuck:
                watched.look(self._board.stopping)
        return casualty

    def kill_all(self, why: str, seconds: float) -> None:
        """Kill every process, and give them that long to be gone."""
        deadline = time.monotonic() + seconds
        for watched in self.living():
            watched.kill(why)
        while self.living() and time.monotonic() < deadline:
            time.sleep(0.01)
            self.look()

    def living(self) -> list[Watched]:
        with self._lock:
            for rows in self._board.processes():
                if rows.index not in self._living and rows.index not in self._dead:
                    self._living[rows.index] = Watched(rows, is_expendable=rows.pid != self._spared_pid)
            return list(self._living.values())

    def dead(self) -> list[Watched]:
        with self._lock:
            return list(self._dead.values())

    def forget(self, watched: Watched) -> None:
        with self._lock:
            watched.rows.clear()
            del self._dead[watched.rows.index]
