"""A worker's presence: its identity, the folder of its boards, and the upkeep process that it keeps alive."""

import fcntl
import logging
import os
import secrets
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, Self

from tasks_app.core import django_internals
from tasks_app.engine.publisher import publisher
from tasks_app.models import Worker
from tasks_app.worker import events
from tasks_app.worker.upkeep import Upkeep

RESTART_SECONDS = 0.5

logger = logging.getLogger("belfry")


os.register_at_fork(after_in_child=django_internals.forget_connection_pools)


class Station:
    def __init__(
        self,
        name: str,
        *,
        concurrency: int = 1,
        queues: Sequence[str] = (),
        excluded: Sequence[str] = (),
        does_chores: bool = True,
    ) -> None:
        self.name = name
        self.worker = Worker(
            id=f"{name}/{secrets.token_hex(4)}",
            host=socket.gethostname(),
            pid=os.getpid(),
            concurrency=concurrency,
            queues=list(queues),
            excluded_queues=list(excluded),
        )
        self.folder = Path(tempfile.mkdtemp(prefix="belfry-"))
        self._duty_marker = self.folder / "on-duty"
        self._does_chores = does_chores
        self._forked = threading.Event()
        self._closing = threading.Event()
        self._keeper = threading.Thread(target=self._keep_upkeep, name="keeper", daemon=True)

    def open(self) -> None:
        self._duty_marker.touch()
        # systemd leaves a locked folder alone when it clears out old temporary files.
        self._folder_lock = os.open(self.folder, os.O_RDONLY)
        fcntl.flock(self._folder_lock, fcntl.LOCK_SH)
        self._keeper.start()
        # A child forked in the middle of the caller's write would find SQLite locked for ever.
        while self._keeper.is_alive() and not self._forked.wait(RESTART_SECONDS):
            pass

    def close(self) -> None:
        self._closing.set()
        self._duty_marker.unlink(missing_ok=True)
        self._keeper.join()
        os.close(self._folder_lock)
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        self.open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _keep_upkeep(self) -> None:
        """Runs on a thread, since Celery's loop stands still while the broker is down or the pool drains."""
        while True:
            # Database connections belong to threads, so the child inherits none that it could use.
            if (pid := os.fork()) == 0:
                self._become_upkeep()
            self._forked.set()
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
            if self._closing.wait(RESTART_SECONDS):
                return
            logger.warning("The upkeep process ended. Starting another.")

    def _become_upkeep(self) -> NoReturn:
        try:
            # Signals to the whole group are for the worker. Upkeep is needed until its last task ends.
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
                signal.signal(number, signal.SIG_IGN)
            events.speak_as(self.name)
            Upkeep(self.worker, self.folder).run(self._on_duty, does_chores=self._does_chores)
            publisher.flush()
            if os.getppid() != self.worker.pid:
                shutil.rmtree(self.folder, ignore_errors=True)
        except BaseException:
            logger.exception("Upkeep failed.")
        finally:
            os._exit(0)

    def _on_duty(self) -> bool:
        return os.getppid() == self.worker.pid and self._duty_marker.exists()
