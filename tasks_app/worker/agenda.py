"""Which queue a process works on next, and telling others of those that it does not get to."""

import math
import time

from tasks_app.engine.claiming.claim import Claim, Remainder
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.rings import wakeups
from tasks_app.worker.board import Board
from tasks_app.worker.ready_queues import BACKLOG, Ranks, merge

# With a backlog, a process rings other workers only this often. If its runners are full, it also looks at the
# worker's ready queues only this often, or it would at once take back each queue that it left to others.
BACKLOG_SECONDS = 0.05


class Agenda:
    """The queues that one process knows to have work. Only its loop's thread uses it."""

    def __init__(self, board: Board) -> None:
        self._board = board
        self._ready_queues = board.ready_queues
        self._ready: Ranks = {}
        self._unannounced: set[str] = set()  # Nobody else has been rung for these.
        self._without_room: dict[str, Remainder] = {}
        self._rank = BACKLOG  # Of the queue that was chosen last.
        self._rung_at = self._ignores_ready_queues_until = -math.inf

    @property
    def waits_for_room(self) -> bool:
        return bool(self._without_room)

    @property
    def ignores_ready_queues_for(self) -> float:
        """The seconds until it looks at the worker's ready queues again."""
        return max(self._ignores_ready_queues_until - time.monotonic(), 0)

    def add_own(self, queue: str) -> None:
        """For work that this process has just made, and will most likely take itself."""
        merge(self._ready, queue, BACKLOG)
        self._unannounced.add(queue)

    def note_free_runners(self) -> None:
        for queue in self._without_room:
            merge(self._ready, queue, BACKLOG)

    def forget_refusals(self) -> None:
        """For a process whose runners are all free."""
        self._without_room.clear()
        self._ignores_ready_queues_until = -math.inf

    def choose(self, *, for_main_thread: bool) -> str | None:
        """Return the queue to claim from, and leave all others to the worker's other processes.

        `for_main_thread`, queues that wait for that are the only choice, if there are any.
        """
        ranks = {} if self.ignores_ready_queues_for else self._ready_queues.take_all()
        for queue, rank in self._ready.items():
            merge(ranks, queue, rank)
        choices = [*ranks]
        if for_main_thread and Remainder.NEEDS_MAIN_THREAD in self._without_room.values():
            choices = [
                queue for queue in ranks if self._without_room.get(queue) is Remainder.NEEDS_MAIN_THREAD
            ]
        if (chosen := min(choices, key=lambda queue: ranks[queue] >= BACKLOG, default=None)) is not None:
            self._rank = ranks.pop(chosen)
            self._without_room.pop(chosen, None)
        elif ranks:
            self._ignore_ready_queues_briefly()
        # Queues for which it has just got room stay with it, since the others may have none.
        self._ready = {
            queue: ranks.pop(queue)
            for queue in self._ready
            if queue in ranks and self.ignores_ready_queues_for
        }
        self._ready_queues.put(ranks)
        self._announce(self._unannounced - {chosen})
        return chosen

    def note(self, queue: str, claim: Claim) -> None:
        """Act on what a claim has left, before its tasks begin: they may take long."""
        is_unannounced = queue in self._unannounced
        self._unannounced.discard(queue)
        if claim.remainder is Remainder.NOTHING:
            return
        if claim.remainder in (Remainder.MORE, Remainder.CONTENDED):
            self._ready[queue] = BACKLOG
        else:
            self._without_room[queue] = claim.remainder
            self._ignore_ready_queues_briefly()
        if claim.tasks:
            self._ready_queues.put({queue: BACKLOG})
        elif queue in self._without_room and (refusals := max(self._rank, BACKLOG)) < self._processes():
            self._ready_queues.put({queue: refusals + 1})
        # This claim locked more rows than it took. If another worker claimed meanwhile, it skipped them all,
        # took the queue for empty and went to sleep. Without a ring it would stay idle until it next polls.
        if is_unannounced or (claim.tasks and time.monotonic() > self._rung_at + BACKLOG_SECONDS):
            self._rung_at = time.monotonic()
            self._announce({queue})

    def leave_to_others(self) -> None:
        """Before the process does anything else than claim."""
        # A write to the pipe wakes only one process. If that was this one, the others would sleep on beside a
        # queue with work. Writing the entries again wakes the next.
        self._ready_queues.put(self._ready_queues.take_all() | self._ready)
        self._ready = {}
        self._announce({*self._unannounced})

    def _ignore_ready_queues_briefly(self) -> None:
        if not self.ignores_ready_queues_for:
            self._ignores_ready_queues_until = time.monotonic() + BACKLOG_SECONDS

    def _processes(self) -> int:
        return sum(1 for _ in self._board.processes())

    def _announce(self, queues: set[str]) -> None:
        if queues:
            self._unannounced -= queues
            with engine_connection_as_default():
                wakeups.broadcast(tuple(queues))
