"""What a pool process does with its turn: claim, run and settle, until others need the process."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

from tasks_app import observability
from tasks_app.engine import claimed, db, db_errors, queues, wakeups
from tasks_app.engine.claim import Claim, Claimer
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.connection import own_connection
from tasks_app.engine.heads import SMALLEST_LOOK
from tasks_app.engine.settle import settle_surely
from tasks_app.models import Worker
from tasks_app.worker import events
from tasks_app.worker.board import Board, ProcessRows
from tasks_app.worker.capacity import CLAIM_ROWS, Capacity, Durations, PoolCapacity, needs_of
from tasks_app.worker.execute import Slot, set_clock
from tasks_app.worker.monitor import Monitor
from tasks_app.worker.sequence import TaskSequence, popped
from tasks_app.worker.sessions import Sessions
from tasks_app.worker.slots import PoolSlots, Slots

TURN_SECONDS = 1.0
NEWS_SECONDS = 0.01  # How often a process with busy slots looks at the board.
# With a backlog, refilling slots comes first: it settles, rings and looks for other queues only this often.
BACKLOG_SECONDS = 0.05
CLOCK_SECONDS = 10.0
PAUSE_WHEN_CONTENDED = 0.002

logger = logging.getLogger("belfry")


class _Queues:
    """The queues that a turn knows to have work."""

    def __init__(self, board: Board, first: str, with_celery_calls: bool) -> None:
        self.ready = {first: None}  # In the order in which they are served.
        self.without_room: set[str] = set()
        self.needing_main_thread: set[str] = set()
        self.with_celery_calls = {first: with_celery_calls}  # For each that the worker is known to serve.
        self._board = board
        self._news, self._changes = board.news, board.queue_changes
        self._next_look = 0.0

    def try_again(self) -> None:
        self.ready |= dict.fromkeys(self.without_room)
        self.without_room.clear()

    def follow_news(self, worker_id: str) -> None:
        if self._news == self._board.news or (self.without_room and time.monotonic() < self._next_look):
            return
        self._news, self._next_look = self._board.news, time.monotonic() + BACKLOG_SECONDS
        self.try_again()
        if self._changes != (changes := self._board.queue_changes):
            self._changes, self.ready, self.with_celery_calls = changes, {}, {}
            self.needing_main_thread.clear()
        # After an outage, upkeep tells the news again.
        with db_errors.suppress_transient(), own_connection():
            ready = queues.with_ready_tasks()
            if new := {*ready} - self.with_celery_calls.keys():
                for worker in Worker.objects.filter(id=worker_id):
                    served = filter(worker.serves, new)
                    self.with_celery_calls |= {queue: worker.takes_celery_calls(queue) for queue in served}
            self.ready |= {queue: None for queue in ready if queue in self.with_celery_calls}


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
        self._worker_id = worker_id
        self._board = board
        self._rows = rows = board.join()
        self.main = Slot(rows.new_slot())
        self._slots = self._make_slots(rows)
        self._monitor = Monitor(rows, self.main, self._slots, self._settle_slots)
        self._claimer = Claimer(worker_id)
        self._durations = Durations()
        self._tasks_left = most_tasks or math.inf
        self._is_too_big = is_too_big
        self._look = SMALLEST_LOOK  # How many rows the next claim reads.
        self._clock_set_at = self._settled_at = self._rung_at = -math.inf
        self._last_in_slots: ClaimedTask | None = None
        self._has_run = False

    @property
    def is_spent(self) -> bool:
        """Whether the process should end, and another take its place."""
        return bool(self.is_leaving or self._tasks_left <= 0 or self._has_outgrown())

    def take_turn(
        self, queue: str, seconds: float = TURN_SECONDS, *, with_celery_calls: bool = True
    ) -> list[str]:
        """Work on a queue, and return those that may have more."""
        self._rows.holder = claimed.new_holder()
        self._rows.beat()
        self._monitor.wake()
        try:
            return self._work(_Queues(self._board, queue, with_celery_calls), time.monotonic() + seconds)
        except Exception:
            self._let_slots_end()  # Or their tasks would be rescued while they run.
            raise
        finally:
            with self._monitor.tasks_in_hand:  # The monitor may still be settling.
                self._rows.holder = 0  # From here on, upkeep rescues whatever its tokens still hold.

    def _work(self, known: _Queues, deadline: float) -> list[str]:
        slots, main_thread_free_at = self._slots, time.monotonic()
        while True:
            if slots.collect():
                known.try_again()
            if slots.busy:
                known.follow_news(self._worker_id)
            if slots.leave_main_thread_free:
                main_thread_free_at = time.monotonic()
            # Once slots have had the process for a turn, they let it empty for whatever has to run alone.
            gives_way = time.monotonic() > main_thread_free_at + TURN_SECONDS
            queue = self._next_queue(known, gives_way)
            if queue is not None:
                self._serve(queue, known, gives_way)
            if slots.unsettled and not self._refilling_comes_first(known):
                self._settle_slots()
            if slots.busy:
                if queue is None:
                    slots.wait(NEWS_SECONDS)
            elif queue is None or not known.ready or self._board.queues_wait or time.monotonic() > deadline:
                return [*known.ready]

    def _refilling_comes_first(self, known: _Queues) -> bool:
        has_backlog = known.without_room and self._slots.busy and not self._slots.holds_once
        return bool(has_backlog) and time.monotonic() < self._settled_at + BACKLOG_SECONDS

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
        if self._must_stop() or self._tasks_left <= 0 or (gives_way and self._board.messages_wait):
            return None
        choices = known.needing_main_thread if gives_way and known.needing_main_thread else known.ready
        return next((queue for queue in known.ready if queue in choices), None)

    def _serve(self, queue: str, known: _Queues, gives_way: bool) -> None:
        del known.ready[queue]
        known.needing_main_thread.discard(queue)
        capacity = self._capacity(gives_way)
        with self._monitor.tasks_in_hand:
            if (claim := self._claim(queue, capacity, known.with_celery_calls[queue])) is None:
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
            self._run_sequence(sequence)
        elif claim.more_waiting and not (lacks_room or claim.handled):
            time.sleep(PAUSE_WHEN_CONTENDED)

    def _claim(self, queue: str, capacity: Capacity, with_celery_calls: bool) -> Claim | None:
        try:
            with own_connection():
                if time.monotonic() > self._clock_set_at + CLOCK_SECONDS:
                    db.twice(set_clock)  # The connection may have gone stale while this process was idle.
                    self._clock_set_at = time.monotonic()
                claim = partial(self._claimer.claim, queue, claimed.new_token(self._rows.holder), capacity)
                return db.twice(partial(claim, with_celery_calls=with_celery_calls))
        except Exception as error:
            if db_errors.is_transient(error):
                logger.warning("Cannot claim tasks, because the database is not available: %s", error)
            else:
                logger.exception("Cannot claim tasks from the queue %s.", queue)
        return None

    def _start(self, queue: str, claim: Claim, capacity: Capacity) -> None:
        if claim.more_waiting and not (
            self._slots.busy and time.monotonic() < self._rung_at + BACKLOG_SECONDS
        ):
            self._rung_at = time.monotonic()
            wakeups.ring(queue)
        observability.prepare(name_tasks=True)
        if capacity.in_slots:
            self._slots.start(claim.tasks)
            self._count(len(claim.tasks))
        else:
            if len(claim.tasks) == 1:
                events.started(claim.tasks)
            self._monitor.sequence = TaskSequence(queue, claim, is_marked=capacity.needs_mark)

    def _run_sequence(self, sequence: TaskSequence) -> None:
        try:
            ended = sequence.run(
                partial(self.main.execute, sessions=Sessions.of_this_thread()), self._must_stop
            )
        finally:
            self._monitor.sequence = None
        self._durations.learn(ended)
        self._count(len(ended))

    def _count(self, started: int) -> None:
        self._has_run = True
        self._tasks_left -= started
        self._rows.started += started

    def _settle_slots(self) -> None:
        with self._monitor.tasks_in_hand, own_connection():
            settle_surely(list(popped(self._slots.unsettled)))
        self._settled_at = time.monotonic()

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
