"""The thread in a pool process that looks after its running tasks, whatever the main thread is doing."""

import asyncio
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from tasks_app.engine.database import db
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.tasks import claimed, task_locks
from tasks_app.worker import event_loop, events
from tasks_app.worker.board import ProcessRows
from tasks_app.worker.execute import Runner
from tasks_app.worker.runners import ConcurrentRunners
from tasks_app.worker.sequence import TaskSequence

LOOK_SECONDS = 0.05
SLOW_SECONDS = 0.1
BLOCKED_SECONDS = 0.25
IDLE_LOOKS = 10

logger = logging.getLogger("belfry")


class Monitor:
    """It never uses the database itself, so that no outage keeps it from stopping a task."""

    def __init__(
        self,
        rows: ProcessRows,
        main: Runner,
        runners: ConcurrentRunners,
        settle_concurrent: Callable[[], None],
    ) -> None:
        self.sequence: TaskSequence | None = None
        self.claim_lock = threading.RLock()  # Held by whichever thread claims or settles.
        self.is_main_thread_lent = False  # To Celery, as for a message from the broker.
        self._board_rows = rows
        self._main = main
        self._runners = runners
        self._settle_concurrent = settle_concurrent
        self._orders = rows.orders
        self._awake = threading.Event()
        self._writer = ThreadPoolExecutor(1, "belfry-writer")
        self._writing: Future[None] | None = None
        self._loop_answered = self._loop_asked = 0.0
        self._blocker: asyncio.Task[object] | None = None
        self._paused: list[Runner] = []
        threading.Thread(target=self._run, name="belfry-monitor", daemon=True).start()

    def wake(self) -> None:
        if not self._awake.is_set():
            self._awake.set()

    def _run(self) -> None:
        while self._awake.wait():
            idle_looks = 0
            while idle_looks < IDLE_LOOKS:
                time.sleep(self._pause())
                idle_looks = 0 if self._board_rows.token_prefix else idle_looks + 1
                try:
                    self._look()
                except Exception:
                    logger.exception("Cannot look after the running tasks.")
            # The loop may claim after our last look, find the event still set, and not set it. After this
            # `clear`, nobody would look after those tasks. So we check once more.
            self._awake.clear()
            if self._board_rows.token_prefix:
                self._awake.set()

    def _pause(self) -> float:
        """Until the next look, which comes early if the sequence turns slow before it."""
        left = sequence.began + SLOW_SECONDS - time.monotonic() if (sequence := self.sequence) else 0
        return left if 0 < left < LOOK_SECONDS else LOOK_SECONDS

    def _look(self) -> None:
        if self._orders != (orders := self._board_rows.orders):
            self._orders = orders
            for runner in [runner for runner in self._runners.all if runner.row.stop_order()]:
                self._runners.pass_on_order(runner)
        if not (self._is_loop_blocked() or self._all_wait_for_stuck_tasks()):
            self._board_rows.beat()
        if self._writing and not self._writing.done():
            return
        sequence = self.sequence
        is_slow = bool(sequence and time.monotonic() - sequence.began > SLOW_SECONDS)
        running = [task for runner in (*self._runners.all, *[self._main] * is_slow) if (task := runner.task)]
        events.started(running)
        if is_slow and sequence and sequence.holds_others:
            self._write(sequence.hand_back_and_settle)
        elif (is_slow or self.is_main_thread_lent) and self._runners.unsettled:
            self._write(self._settle_concurrent)
        elif published := [task for task in running if (at := task.publish_at) and at <= time.monotonic()]:
            self._write(partial(_store_output, published))
        elif self._board_rows.stuck and self.claim_lock.acquire(blocking=False):
            self._end_if_only_stuck_tasks_are_left()
            self.claim_lock.release()

    def _write(self, write: Callable[[], None]) -> None:
        """Have another thread write.

        `write` must get its locks first and its connection second. If it took the idle connection and then
        waited for the loop's lock, the loop would find none idle, and open another.
        """

        def contained() -> None:
            try:
                db.retry_through_outages(write)
            except Exception:
                logger.exception("Cannot store what has happened beside a slow task.")

        self._writing = self._writer.submit(contained)

    def _end_if_only_stuck_tasks_are_left(self) -> None:
        running = self._board_rows.running()
        under_way = self._runners.unfinished + bool(self.sequence or self.is_main_thread_lent)
        stuck = [task for task in running if self._board_rows.row(task.row_number).stop_order()]
        if under_way == len(stuck) == self._board_rows.stuck and not self._runners.unsettled:
            logger.warning("Ending process %s: a task did not stop when it was told to.", os.getpid())
            os.kill(os.getpid(), signal.SIGKILL)

    def _all_wait_for_stuck_tasks(self) -> bool:
        """A coroutine that is stuck in a synchronous call keeps the thread that others need for theirs."""
        if not (self._board_rows.stuck and self._runners.coroutines) or self._runners.unsettled:
            return False
        held_up = {row for lane in event_loop.get().lanes for row in lane.held_up()}
        others = {runner.row for runner in self._runners.all if runner.task and not runner.row.stop_order()}
        return bool(others) and others <= held_up

    def _is_loop_blocked(self) -> bool:
        """Name a coroutine that keeps the event loop to itself, and stop the others' clocks meanwhile."""
        if not (self._runners.coroutines or self._paused):
            self._loop_asked = 0.0
            return False
        loop, now = event_loop.get().loop, time.monotonic()
        current = asyncio.current_task(loop)
        if self._loop_answered >= self._loop_asked or current is not self._blocker:
            self._loop_asked, self._blocker = now, current
            loop.call_soon_threadsafe(self._answer)
            return False
        if now - self._loop_asked > BLOCKED_SECONDS and not self._paused:
            self._report_blocker(self._runners.coroutines.copy())
        return now - self._loop_asked > BLOCKED_SECONDS

    def _report_blocker(self, coroutines: dict[Runner, asyncio.Task[None]]) -> None:
        culprit = "Something that a task has started"
        for runner, coroutine in coroutines.items():
            if coroutine is not self._blocker:
                runner.row.pause()
            elif task := runner.task:
                culprit = f"Task {task.type} #{task.id}"
        # The event loop's thread may run `_answer` at any moment. If it found this list before the clocks
        # were paused, it would resume them first, and they would then stay paused for good.
        self._paused = [*coroutines]
        frame = sys._current_frames()[event_loop.get().thread.ident or 0]
        place = "".join(traceback.format_stack(frame, limit=3)).rstrip()
        logger.warning("%s blocks the event loop, and %d tasks with it:\n%s", culprit, len(coroutines), place)

    def _answer(self) -> None:
        self._loop_answered = time.monotonic()
        paused, self._paused = self._paused, []
        for runner in paused:
            runner.row.resume()


def _store_output(tasks: list[claimed.ClaimedTask]) -> None:
    with engine_connection_as_default():
        task_locks.store_output(tasks)
