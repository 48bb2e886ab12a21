"""The loop of a process that runs tasks: choose a queue, claim, run, settle, and wait.

docs/architecture.md draws its states. Its `Host` says when Celery needs the process for something else.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial

from tasks_app import observability
from tasks_app.engine.claiming.claim import Claim, Claimer, Remainder
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.database.db import sync_clock
from tasks_app.engine.settling.settle import settle_with_retries
from tasks_app.engine.tasks import task_locks
from tasks_app.worker import events
from tasks_app.worker.agenda import BACKLOG_SECONDS, Agenda
from tasks_app.worker.board import Board, ProcessRows
from tasks_app.worker.capacity import Planner
from tasks_app.worker.execute import Runner
from tasks_app.worker.listening import ServedQueues
from tasks_app.worker.monitor import Monitor
from tasks_app.worker.pipes import Sleeper
from tasks_app.worker.runners import ConcurrentRunners
from tasks_app.worker.sequence import TaskSequence, popped
from tasks_app.worker.sessions import Sessions

# Once concurrent tasks have kept the main thread from other work for so long, no more of them start.
GIVE_WAY_SECONDS = 1.0
LONGEST_SLEEP = 1.0
CLOCK_SECONDS = 10.0
PAUSE_WHEN_CONTENDED = 0.002

logger = logging.getLogger("belfry")


class Host:
    """What a loop shares its thread with. This one never needs it. See `hosts` for Celery's pools."""

    def needs_thread(self) -> bool:
        return False

    def offer_thread(self, sleep: Callable[..., None] | None) -> bool:
        """Return whether the host takes the thread now.

        A loop with nothing to do passes `sleep`, which also ends when a descriptor given to it is readable.
        """
        if sleep:
            sleep()
        return False

    def is_over(self, started: int) -> bool:
        """Whether the loop should end for good, after it has started so many tasks."""
        return False

    def tasks_left(self, started: int) -> float:
        return math.inf


class Loop:
    """There is one in each process that runs tasks."""

    def __init__(
        self,
        board: Board,
        host: Host,
        make_runners: Callable[[ProcessRows], ConcurrentRunners] = ConcurrentRunners,
    ) -> None:
        self._board, self._host = board, host
        self._board_rows = rows = board.join()
        self.main = Runner(rows.new_row())
        self._runners = make_runners(rows)
        self._monitor = Monitor(rows, self.main, self._runners, self._settle_concurrent)
        self._served = ServedQueues(board)
        self._agenda = Agenda(board)
        self._planner = Planner()
        self._claimer = Claimer(board.worker_id)
        self._sleeper = Sleeper(shared=board.ready_queues.fileno())
        self._thread: int | None = None  # While it runs.
        self._started = 0
        self._clock_set_at = self._settled_at = self._main_thread_free_at = -math.inf

    def run(self) -> None:
        """Return when the host takes the thread, or when the loop is over and all its tasks are settled."""
        self._thread, self._monitor.is_main_thread_lent = threading.get_ident(), False
        try:
            while True:
                is_idle = not self._step()
                if self.is_over and not self._runners.busy:
                    return
                if self._runners.leave_main_thread_free and not self.is_over:
                    if self._host.offer_thread(self._sleep if is_idle else None):
                        return
                elif is_idle:
                    self._sleep()
        finally:
            self._thread, self._monitor.is_main_thread_lent = None, True
            self._agenda.leave_to_others()

    def _step(self) -> bool:
        """Claim once if a queue has work, and settle ended concurrent tasks. Return whether it did either."""
        try:
            self._collect()
            if (queue := self._choose()) is not None:
                self._work_on(queue)
            if self._runners.unsettled and not self._refilling_comes_first():
                self._settle_concurrent()
                return True
        except Exception:
            logger.exception("Cannot work on the queues.")
            self.finish()
            return False
        finally:
            if not self._runners.busy:
                self._drop_token_prefix()
        return queue is not None

    def _work_on(self, queue: str) -> None:
        with self._monitor.claim_lock:
            claim = self._claim(queue)
            self._planner.note(claim)
            self._agenda.note(queue, claim)
            sequence = self._start(queue, claim) if claim.tasks else None
        if sequence:
            self._run_sequence(sequence)
        elif claim.remainder is Remainder.CONTENDED:
            time.sleep(PAUSE_WHEN_CONTENDED)

    @property
    def is_over(self) -> bool:
        return self._host.is_over(self._started)

    @property
    def has_tasks(self) -> bool:
        return bool(self._runners.busy)

    def wake(self) -> None:
        """End its sleep, from any thread or a signal's handler."""
        self._runners.wake.write()

    def finish(self) -> None:
        """Wait for the concurrent tasks, and settle them. Until then, they must not be rescued."""
        while self._runners.busy:
            self._runners.wait(partial(self._sleeper.sleep, (self._runners.wake.fileno(),), LONGEST_SLEEP))
            self._runners.collect()
            self._settle_concurrent()
        self._drop_token_prefix()

    def hear(self, queue: str) -> bool:
        """Hear a ring of this very process. Return True if the loop is about to look, so nobody else need."""
        if not self._served.includes(queue):
            return False
        if self._thread == threading.get_ident() and self.main.task is None:
            self._agenda.add_own(queue)
            return True
        self._board.ready_queues.add([queue])
        return False

    def _collect(self) -> None:
        if self._runners.collect():
            self._agenda.note_free_runners()
        if not self._runners.busy:
            self._agenda.forget_refusals()
        if self._runners.leave_main_thread_free:
            self._main_thread_free_at = time.monotonic()

    def _choose(self) -> str | None:
        if not self._may_claim():
            self._agenda.leave_to_others()
            return None
        while (queue := self._agenda.choose(for_main_thread=self._gives_way())) is not None:
            if self._served.includes(queue):  # Remote control may have taken it away since it rang.
                return queue
        return None

    def _may_claim(self) -> bool:
        return not (self._must_stop() or (self._gives_way() and self._host.needs_thread()))

    def _must_stop(self) -> bool:
        return bool(self._board.stopping or self._board_rows.stuck or self.is_over)

    def _gives_way(self) -> bool:
        return time.monotonic() > self._main_thread_free_at + GIVE_WAY_SECONDS

    def _claim(self, queue: str) -> Claim:
        """If it fails, the queue waits until upkeep's polling finds it again."""
        if not self._board_rows.token_prefix:
            self._board_rows.token_prefix = task_locks.new_prefix()
            events.set_hostname(self._board.hostname if self._board.is_monitored else None)
        self._board_rows.beat()
        token = task_locks.new_token(self._board_rows.token_prefix)

        def claim() -> Claim:
            if time.monotonic() > self._clock_set_at + CLOCK_SECONDS:
                sync_clock()
                self._clock_set_at = time.monotonic()
            most = self._host.tasks_left(self._started)
            capacity = self._runners.capacity(self._planner, most, gives_way=self._gives_way())
            takes_calls = self._served.worker.takes_celery_calls(queue)
            return self._claimer.claim(queue, token, capacity, with_celery_calls=takes_calls)

        try:
            with engine_connection_as_default():
                return db.retry_once(claim)  # The connection may have gone stale while this process was idle.
        except Exception as error:
            if db_errors.is_transient(error):
                logger.warning("Cannot claim tasks, because the database is not available: %s", error)
            else:
                logger.exception("Cannot claim tasks from the queue %s.", queue)
        return Claim(token)

    def _start(self, queue: str, claim: Claim) -> TaskSequence | None:
        """Start the tasks concurrently, or return them as a sequence for this thread."""
        self._monitor.wake()
        observability.prepare(name_tasks=True)
        if claim.is_concurrent:
            self._runners.start(claim.tasks)
            self._count(len(claim.tasks))
            return None
        if len(claim.tasks) == 1:
            events.started(claim.tasks)
        self._monitor.sequence = TaskSequence(queue, claim)
        return self._monitor.sequence

    def _run_sequence(self, sequence: TaskSequence) -> None:
        try:
            execute = partial(self.main.execute, sessions=Sessions.of_this_thread())
            ended = sequence.run(execute, self._must_stop)
        finally:
            self._monitor.sequence = None
        self._planner.durations.learn(ended)
        self._count(len(ended))

    def _count(self, started: int) -> None:
        self._started += started
        self._board_rows.started += started

    def _refilling_comes_first(self) -> bool:
        """With a backlog for its runners, a process settles in larger sets."""
        has_backlog = (
            self._agenda.waits_for_room and self._runners.busy and not self._runners.has_at_most_once_task
        )
        return bool(has_backlog) and time.monotonic() < self._settled_at + BACKLOG_SECONDS

    def _settle_concurrent(self) -> None:
        with self._monitor.claim_lock, engine_connection_as_default():
            settle_with_retries(list(popped(self._runners.unsettled)))
        self._settled_at = time.monotonic()

    def _drop_token_prefix(self) -> None:
        # Upkeep rescues any of this worker's tasks whose prefix no process shows. The monitor's thread may
        # still be settling some, which would be recorded as lost if we did not wait for its lock.
        with self._monitor.claim_lock:
            self._board_rows.token_prefix = 0

    def _sleep(self, *others: int) -> None:
        """Until a queue has work, a concurrent task ends, or one of the other descriptors is readable."""
        descriptors, seconds = (self._runners.wake.fileno(), *others), LONGEST_SLEEP
        if not self._may_claim() or self._runners.unsettled:
            seconds = BACKLOG_SECONDS
        if ignores_ready_queues_for := self._agenda.ignores_ready_queues_for:
            seconds = min(seconds, ignores_ready_queues_for)
        elif self._may_claim():
            descriptors += (self._board.ready_queues.fileno(),)
        self._runners.wait(partial(self._sleeper.sleep, descriptors, seconds))
