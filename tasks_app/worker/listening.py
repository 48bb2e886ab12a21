"""Finding out which of a worker's queues have work, and telling its processes.

One thread of the upkeep process listens for the whole worker. A listener in each pool process would save the
write to a pipe, but cost a connection for each, and a LISTEN and an UNLISTEN around every long task.
"""

import threading
from collections.abc import Iterable

from tasks_app import conf
from tasks_app.engine import queues
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.database.dead_rows import FullScans
from tasks_app.engine.rings import wakeups
from tasks_app.models import Worker
from tasks_app.worker.board import Board

QUICK_POLL_SECONDS = 0.06
LONGEST_WAIT = 1.0


class ServedQueues:
    """Which queues a worker serves. Its main process shows them on the board after each change."""

    def __init__(self, board: Board, worker: Worker | None = None) -> None:
        self._board = board
        self._worker = worker or Worker(host=conf.host_name())
        self._changes = 0

    @property
    def worker(self) -> Worker:
        if self._changes != (changes := self._board.queue_changes):
            vars(self._worker).update(self._board.served_queues())
            self._changes = changes
        return self._worker

    def includes(self, queue: str) -> bool:
        return bool(self._board.queue_changes) and self.worker.serves(queue)

    def mark_ready(self, ready: Iterable[str]) -> None:
        self._board.ready_queues.add(filter(self.includes, ready))


def listen(served: ServedQueues, leaving: threading.Event) -> None:
    """Upkeep's rounds poll in any case, for rings that were lost. Where none arrive, this polls faster."""
    listener, polls = wakeups.listen(served.includes), FullScans()
    while not leaving.is_set():
        served.mark_ready(listener.wait(LONGEST_WAIT if listener.hears else QUICK_POLL_SECONDS))
        if not listener.hears and polls.is_due:
            try:
                with engine_connection_as_default():
                    served.mark_ready(polls.query(queues.with_ready_tasks))
            except Exception:  # The rounds ask the same question, and report what is wrong.
                leaving.wait(LONGEST_WAIT)
    listener.close()
