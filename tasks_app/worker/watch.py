"""Upkeep's eye on the pool processes of its own worker. It needs no database, so no outage stops it."""

import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tasks_app import conf
from tasks_app.worker.board import STOP_SIGNAL, Board, Reason

logger = logging.getLogger("belfry")


class Watched:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.board = Board.open(path)
        self._process: psutil.Process | None = None
        self._kill_at: dict[tuple[int, int], float] = {}
        self._frozen_since: float | None = None
        with suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(int(path.name))

    def look(self) -> bool:
        """Enforce what is due, and return whether the process is alive."""
        if self._process is None:
            return False
        token, task_id, deadline = self.board.current()
        if not token:
            return bool(psutil.pid_exists(self._process.pid))
        now = time.monotonic()
        try:
            status = self._process.status()
        except psutil.NoSuchProcess:
            return False
        self._frozen_since = (self._frozen_since or now) if status == psutil.STATUS_STOPPED else None
        if self._frozen_since and now - self._frozen_since > conf.LOCK_TIMEOUT.value:
            self.kill("it is frozen")
        elif now > self._kill_at.get((token, task_id), now):
            self.kill(f"task {task_id} did not stop when it was told to")
        elif task_id and 0 < deadline < now:
            self.stop(token, task_id, Reason.TIMEOUT)
        return status != psutil.STATUS_ZOMBIE

    def stop(self, token: int, task_id: int, reason: Reason) -> None:
        """Interrupt a task if it is still running. If it then goes on, its process is killed."""
        if self._process and (token, task_id) not in self._kill_at:
            self._kill_at = {(token, task_id): time.monotonic() + conf.STOP_GRACE.value}
            self.board.order_stop(token, task_id, reason)
            with suppress(psutil.NoSuchProcess):
                self._process.send_signal(STOP_SIGNAL)

    def kill(self, why: str) -> None:
        if self._process:
            logger.warning("Killing process %s: %s.", self._process.pid, why)
            with suppress(psutil.NoSuchProcess):
                self._process.kill()


class Watch:
    """One thread calls `look`. Another reads `living` and deals with the `dead`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._living: dict[str, Watched] = {}
        self._dead: dict[str, Watched] = {}

    def look(self) -> bool:
        """Look at every process, and return whether one has just died with a claim in hand."""
        casualty = False
        for watched in self.living():
            if not watched.look():
                casualty |= bool(watched.board.token)
                with self._lock:
                    self._dead[watched.path.name] = self._living.pop(watched.path.name)
        return casualty

    def living(self) -> list[Watched]:
        with self._lock:
            for name in os.listdir(self._folder):  # noqa: PTH208
                if name.isdigit() and name not in self._living and name not in self._dead:
                    self._living[name] = Watched(self._folder / name)
            return list(self._living.values())

    def dead(self) -> list[Watched]:
        with self._lock:
            return list(self._dead.values())

    def forget(self, watched: Watched) -> None:
        with self._lock:
            watched.path.unlink(missing_ok=True)
            del self._dead[watched.path.name]
