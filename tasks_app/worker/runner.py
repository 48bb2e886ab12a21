"""What a pool process does with its turn: claim, run and settle, until others need the process."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from tasks_app import observability
from tasks_app.engine import claimed, db, queues, wakeups
from tasks_app.engine.claim import Claim, Claimer
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.connection import own_connection
from tasks_app.engine.heads import SMALLEST_LOOK
from tasks_app.engine.settle import settle_surely
from tasks_app.models import Worker
from tasks_app.worker import events, execute
from tasks_app.worker.board import Board, ProcessRows
from tasks_app.worker.capacity import CLAIM_ROWS, Capacity, Durations, PoolCapacity, needs_of
from tasks_app.worker.execute import Slot
from tasks_app.worker.monitor import Monitor
from tasks_app.worker.sequence import Sequence, popped
from tasks_app.worker.sessions import Sessions
from tasks_app.worker.slots import PoolSlots, Slots

TURN_SECONDS = 1.0
NEWS_SECONDS = 0.01  # How often a process with busy slots looks at the board.
# With a backlog, refilling slots comes first: it settles, rings and looks for other queues only this often.
BACKLOG_SECONDS = 0.05
CLOCK_SECONDS = 10.0
PAUSE_WHEN_CONTENDED = 0.002

logger = logging.getLogger("belfry")


@dataclass
class _Queues:
    """The queues that a turn knows to have work."""

    ready: dict[str, None]  # In the order in which they are served.
    without_room: set[str] = field(default_factory=set)
    needing_main_thread: set[str] = field(default_factory=set)

    def try_again(self) -> None:
        self.ready |= dict.fromkeys(self.without_room)
        self.without_room.clear()


class Runner:
    """There is one in each process that runs tasks. A turn lasts for as long as any of its slots is busy."""

    def __init__(
        self,
        worker_id: str,
        board: Board,
        most_tasks: int | None = None,
        is_too_big: Callable[[], bool] | None = None,
    ) -> None:
        self.is_leaving = False
        self._board = board
        self._rows = rows = board.join()
        self.main = Slot(rows.new_slot())
        self._slots = self._make_slots(rows)
        self._monitor = Monitor(rows, self.main, self._slots, self._settle_slots)
        self._claimer = Claimer(worker_id)
        self._durations = Durations()
        self._tasks_left = most_tasks or math.inf
        self._is_too_big = is_too_big
        self._look = SMALLEST_LOOK
        self._clock_set = self._settled = self._asked = self._rung = -math.inf
        self._last_in_slots: ClaimedTask | None = None
        self._with_calls: dict[str, bool] = {}  # For each queue, whether it takes Celery's calls too.
        self._has_run = False

    @property
    def is_spent(self) -> bool:
        """Whether the process should end, and another take its place."""
        return bool(self.is_leaving or self._tasks_left <= 0 or self._has_outgrown())

    def take_turn(self, queue: str, seconds: float = TURN_SECONDS, *, with_calls: bool = True) -> list[str]:
        """Work on a queue, and return those that may have more."""
        self._rows.holder = claimed.new_holder()
        self._rows.beat()
        self._with_calls = {queue: with_calls}
        self._monitor.wake()
        try:
            return self._work(_Queues({queue: None}), time.monotonic() + seconds)
        except Exception:
            self._let_slots_end()  # Or their tasks would be rescued while they run.
            raise
        finally:
            with self._monitor.tasks_in_hand:  # The monitor may still be settling.
                self._rows.holder = 0  # From here on, upkeep rescues whatever its tokens still hold.

    def _work(self, known: _Queues, deadline: float) -> list[str]:
        board, slots, news = self._board, self._slots, self._board.news
        shared_since = time.monotonic()  # When the main thread was last free.
        while True:
            if slots.collect():
                known.try_again()
            if slots.leave_main_thread_free:
                shared_since = time.monotonic()
            has_backlog = known.without_room and time.monotonic() < self._asked + BACKLOG_SECONDS
            if slots.busy and not has_backlog and news != (news := board.news):
                known.try_again()
                known.ready |= dict.fromkeys(self._ready_queues())
            queue = self._next_queue(known, gives_way := time.monotonic() > shared_since + TURN_SECONDS)
            if queue is not None:
                self._serve(queue, known, gives_way)
            can_wait = known.without_room and slots.busy and not slots.holds_once
            if slots.unsettled and not (can_wait and time.monotonic() < self._settled + BACKLOG_SECONDS):
                self._settle_slots()
            if slots.busy:
                if queue is None:
                    slots.wait(NEWS_SECONDS)
            elif queue is None or not known.ready or board.queues_wait or time.monotonic() > deadline:
                return [*known.ready]

    def _let_slots_end(self) -> None:
        while self._slots.busy:
            self._slots.wait(TURN_SECONDS)
            self._slots.collect()
            self._settle_slots()

    def _must_stop(self) -> bool:
        return bool(self._board.stopping or self.is_leaving or self._rows.stuck or self._has_outgrown())

    def _has_outgrown(self) -> bool:
        # As in Celery, a process that is too big from its start still runs one task.
        return self._is_too_big is not None and self._has_run and self._is_too_big()

    def _next_queue(self, known: _Queues, gives_way: bool) -> str | None:
        """Once slots have had the process for a turn, they let it empty for whatever has to run alone."""
        if self._must_stop() or self._tasks_left <= 0 or (gives_way and self._board.messages_wait):
            return None
        choices = known.needing_main_thread if gives_way and known.needing_main_thread else known.ready
        return next((queue for queue in known.ready if queue in choices), None)

    def _serve(self, queue: str, known: _Queues, gives_way: bool) -> None:
        del known.ready[queue]
        known.needing_main_thread.discard(queue)
        capacity = self._capacity(gives_way)
        with self._monitor.tasks_in_hand:
            if (claim := self._claim(queue, capacity)) is None:
                return
            if claim.tasks:
                self._start(queue, claim, capacity)
        self._last_in_slots = claim.tasks[-1] if claim.tasks and capacity.in_slots else None
        if capacity.lacks_main_thread:
            known.needing_main_thread.add(queue)
        lacks_room = capacity.lacks_slots or capacity.lacks_main_thread
        # With room for nothing that it saw, it looks further for a task of another type.
        self._look = 2 * (claim.handled or capacity.look * claim.more_waiting)
        if claim.more_waiting and (capacity.lacks_slots or (lacks_room and not claim.tasks)):
            known.without_room.add(queue)
        elif claim.more_waiting:
            known.ready[queue] = None
        if sequence := self._monitor.sequence:
            self._run_in_turn(sequence)
        elif claim.more_waiting and not (lacks_room or claim.handled):
            time.sleep(PAUSE_WHEN_CONTENDED)

    def _claim(self, queue: str, capacity: Capacity) -> Claim | None:
        try:
            with own_connection():
                if time.monotonic() > self._clock_set + CLOCK_SECONDS:
                    db.twice(set_clock)  # The connection may have gone stale while this process was idle.
                    self._clock_set = time.monotonic()
                token, with_calls = claimed.new_token(self._rows.holder), self._with_calls[queue]
                return db.twice(lambda: self._claimer.claim(queue, token, capacity, with_calls=with_calls))
        except db.OUTAGES as error:
            logger.warning("Cannot claim tasks, because the database is not available: %s", error)
        except Exception:
            logger.exception("Cannot claim tasks from the queue %s.", queue)
        return None

    def _start(self, queue: str, claim: Claim, capacity: Capacity) -> None:
        if claim.more_waiting and not (self._slots.busy and time.monotonic() < self._rung + BACKLOG_SECONDS):
            self._rung = time.monotonic()
            wakeups.ring(queue)
        observability.prepare(name_tasks=True)
        if capacity.in_slots:
            self._slots.start(claim.tasks)
            self._count(len(claim.tasks))
        else:
            if len(claim.tasks) == 1:
                events.started(claim.tasks)
            self._monitor.sequence = Sequence(queue, claim, is_marked=capacity.needs_mark)

    def _run_in_turn(self, sequence: Sequence) -> None:
        try:
            endings = sequence.run(
                partial(self.main.execute, sessions=Sessions.of_this_thread()), self._must_stop
            )
        finally:
            self._monitor.sequence = None
        self._durations.learn(endings)
        self._count(len(endings))

    def _count(self, started: int) -> None:
        self._has_run = True
        self._tasks_left -= started
        self._rows.started += started

    def _settle_slots(self) -> None:
        with self._monitor.tasks_in_hand, own_connection():
            settle_surely(list(popped(self._slots.unsettled)))
        self._settled = time.monotonic()

    def _ready_queues(self) -> list[str]:
        self._asked = time.monotonic()
        try:
            with own_connection():
                ready = queues.with_ready_tasks()
                # Remote control can change what the worker serves, so its row is read for each new queue.
                if new := {*ready} - self._with_calls.keys():
                    for worker in Worker.objects.filter(id=self._claimer.worker):
                        self._with_calls |= {
                            each: worker.takes_celery_calls(each) for each in new if worker.serves(each)
                        }
        except db.OUTAGES:
            return []  # Upkeep tells the news again.
        return [queue for queue in ready if queue in self._with_calls]

    def _make_slots(self, rows: ProcessRows) -> Slots:
        return Slots(rows)

    def _capacity(self, gives_way: bool) -> Capacity:
        look = self._look
        if last := self._last_in_slots:  # More of its type are likely to follow.
            look = (
                needs_of(last.type, last.stored_options).slots - self._slots.busy[last.type] + SMALLEST_LOOK
            )
        return Capacity(
            self._durations,
            look,
            most=int(min(self._tasks_left, CLAIM_ROWS)),
            busy=self._slots.busy,
            main_thread_is_free=self._slots.leave_main_thread_free,
            gives_way=gives_way,
        )


class PoolRunner(Runner):
    """In the main process of a worker whose pool has threads or greenlets. It runs no task itself."""

    def __init__(self, worker_id: str, board: Board, pool: object, free_places: Callable[[], int]) -> None:
        self._pool = pool
        self._free_places = free_places
        super().__init__(worker_id, board)

    def _make_slots(self, rows: ProcessRows) -> Slots:
        return PoolSlots(rows, self._pool)

    def _capacity(self, gives_way: bool) -> Capacity:
        room = self._free_places() - self._slots.busy.total()
        return PoolCapacity(self._durations, room + 1, most=room)


def set_clock() -> None:
    execute.clock_offset = db.now().timestamp() - time.monotonic()
