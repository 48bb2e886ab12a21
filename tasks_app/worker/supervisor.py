"""A worker's identity and board, and the upkeep process that it keeps alive."""

import atexit
import gc
import logging
import os
import secrets
import selectors
import threading
from collections.abc import Sequence
from typing import Any, Self

import billiard
from django.db import connections
from kombu.utils.compat import detect_environment

from tasks_app import conf
from tasks_app.core import celery_internals, django_internals
from tasks_app.engine.database import connection
from tasks_app.models import Worker
from tasks_app.worker import pool_internals, upkeep_process
from tasks_app.worker.board import Board
from tasks_app.workflows.functions.decorator import code_of_all

RESTART_SECONDS = 0.5
SPARE_PROCESSES = 128  # For a pool that is grown at run time, and for the dead until they are rescued.

logger = logging.getLogger("belfry")

os.register_at_fork(after_in_child=django_internals.forget_connection_pools)


class UpkeepSupervisor:
    def __init__(
        self,
        name: str,
        *,
        queues: Sequence[str] = (),
        excluded: Sequence[str] = (),
        does_duties: bool = True,
        spares_worker: bool = False,
    ) -> None:
        """With `spares_worker`, a stuck task never costs the worker's main process."""
        self.name = name
        self.worker = Worker(
            id=f"{name}/{secrets.token_hex(4)}",
            host=conf.host_name(),
            pid=os.getpid(),
            queues=list(queues),
            excluded_queues=list(excluded),
            workflow_code=code_of_all(),
        )
        self._does_duties = does_duties
        self._spares_worker = spares_worker
        # Unlike threads, greenlets live on in a fork. Those of Django's pool of connections would read from
        # the parent's sockets there, and the task whose answer they took would wait for ever.
        self.may_fork = pool_internals.forks_by_default() and detect_environment() == "default"
        self._closing = threading.Event()
        self._keeper: threading.Thread | None = None

    def make_board(self) -> Board:
        processes = 1 if self._spares_worker else 2 * self.worker.concurrency + SPARE_PROCESSES
        self.board = Board(self.worker.id, processes)
        return self.board

    def open(self) -> None:
        self.board.show_served_queues(self.worker)
        upkeep = self._start_upkeep("fork" if self.may_fork else "spawn")
        self._keeper = threading.Thread(target=self._keep, args=[upkeep], name="belfry-upkeep", daemon=True)
        self._keeper.start()
        atexit.register(self.close)

    def close(self) -> None:
        if self._keeper and self.worker.pid == os.getpid():
            self._closing.set()
            self.board.is_closed = True
            self._keeper.join()

    def __enter__(self) -> Self:
        self.make_board()
        self.open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_upkeep(self, method: str) -> Any:
        names = ["id", "host", "pid", "concurrency", "workflow_code"]
        names += ["queues", "excluded_queues", "celery_queues"]
        fields = {name: getattr(self.worker, name) for name in names}
        orders = upkeep_process.Orders(self.name, fields, self.board, self._does_duties, self._spares_worker)
        if threading.current_thread() is not threading.main_thread() and self._keeper is None:
            # A worker on a thread of a test has its settings, and maybe its database, only in this process.
            upkeep = threading.Thread(target=upkeep_process.run_here, args=[orders], daemon=True)
        else:
            if method == "fork":
                connections.close_all()
                connection.close_idle()
                gc.freeze()  # Or the first collection in each fork, the pool's too, would copy all its pages.
            context: Any = billiard.get_context(method)
            app = celery_internals.current_app()
            upkeep = context.Process(target=upkeep_process.main, args=(app, orders), name="Upkeep")
        upkeep.start()
        return upkeep

    def _keep(self, upkeep: Any) -> None:
        """Runs on a thread, since Celery's loop stands still while the broker is down or the pool drains."""
        while True:
            _join(upkeep)
            if self._closing.wait(RESTART_SECONDS):
                return
            logger.warning("The upkeep process ended. Starting another.")
            try:
                upkeep = self._start_upkeep("spawn")  # A fork would copy locks that other threads hold.
            except OSError as error:  # What killed it, such as a lack of memory, may last a while.
                logger.warning("Cannot start it yet: %s", error)


def _join(upkeep: Any) -> None:
    if not isinstance(upkeep, threading.Thread) and upkeep.is_alive():
        # gevent stops every greenlet to wait for a process that it has not forked itself.
        with selectors.DefaultSelector() as selector:
            selector.register(upkeep.sentinel, selectors.EVENT_READ)
            selector.select()
    upkeep.join()
