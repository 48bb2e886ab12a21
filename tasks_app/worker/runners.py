"""Running many tasks at once in one process: functions on threads, and coroutines on the event loop."""

import asyncio
import ctypes
import gc
import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from tasks_app.core import django_internals
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome, not_started
from tasks_app.exceptions import Interrupted
from tasks_app.worker import event_loop
from tasks_app.worker.board import ProcessRows
from tasks_app.worker.capacity import CLAIM_ROWS, Capacity, Planner, PoolCapacity, needs_of
from tasks_app.worker.execute import Runner
from tasks_app.worker.pipes import Pipe
from tasks_app.worker.sequence import popped
from tasks_app.worker.sessions import Sessions

IDLE_THREAD_SECONDS = 60
NO_THREAD_SECONDS = 1.0
OBJECTS_PER_RUNNER = 5

logger = logging.getLogger("belfry")


class ConcurrentRunners:
    """Only the loop starts tasks and collects them."""

    def __init__(self, rows: ProcessRows) -> None:
        self.all: list[Runner] = []
        self.busy: Counter[str] = Counter()
        self.coroutines: dict[Runner, asyncio.Task[None]] = {}
        self.unsettled: deque[Outcome] = deque()
        self.has_at_most_once_task = (
            False  # Whether a task that must not start twice has been among those now busy.
        )
        self._rows = rows
        self._free: list[Runner] = []
        self._ended: deque[tuple[Runner, ClaimedTask]] = deque()
        self._idle_threads: list[SimpleQueue[tuple[Runner, ClaimedTask]]] = []
        self._only_waiting: set[str] = set()
        self._is_awaited = False
        self.wake = Pipe()  # Readable once a task has ended that the loop waits for.

    @property
    def leave_main_thread_free(self) -> bool:
        """A task on the main thread shares its process only with tasks that wait for other programs."""
        return self.busy.keys() <= self._only_waiting

    @property
    def unfinished(self) -> int:
        return len(self.all) - len(self._free) - len(self._ended)

    def capacity(self, planner: Planner, most: float, *, gives_way: bool) -> Capacity:
        return Capacity(
            planner.durations,
            planner.rows_to_read(self.busy),
            most=int(min(most, CLAIM_ROWS)),
            busy=self.busy,
            main_thread_is_free=self.leave_main_thread_free,
            gives_way=gives_way,
        )

    def start(self, tasks: list[ClaimedTask]) -> None:
        coroutines = []
        self.has_at_most_once_task &= bool(self.busy)
        for task in tasks:
            runner = self._free.pop() if self._free else self._new_runner()
            needs = needs_of(task.type, task.stored_options)
            self.has_at_most_once_task |= needs.at_most_once
            if needs.only_waits:
                self._only_waiting.add(task.type)
            if needs.is_coroutine and self._has_event_loop():
                coroutines.append((runner, task))
            else:
                self._start_thread(runner, task)
        self.busy.update([task.type for task in tasks])
        if coroutines:
            event_loop.get().loop.call_soon_threadsafe(self._start_coroutines, coroutines)

    def collect(self) -> int:
        """Free the runners of the tasks that have ended, and return how many."""
        ended = list(popped(self._ended))
        self._free += [runner for runner, _ in ended]
        self.busy -= Counter([task.type for _, task in ended])
        return len(ended)

    def wait(self, sleep: Callable[[], list[int]]) -> None:
        """Sleep unless a task has ended. `sleep` waits for `wake` too, and returns what is readable."""
        # We set the flag and then look at `_ended`, while `_end` adds to that and then looks at the flag. In
        # the other order, a task could end between our two steps without a write, and we would sleep on.
        self._is_awaited = True
        if not self._ended and self.wake.fileno() in sleep():
            self.wake.read()
        self._is_awaited = False

    def _new_runner(self) -> Runner:
        self.all.append(runner := Runner(self._rows.new_row()))
        # A collection that comes before the runners have turned over would find only living objects.
        if 0 < gc.get_threshold()[0] < OBJECTS_PER_RUNNER * len(self.all):
            gc.set_threshold(OBJECTS_PER_RUNNER * len(self.all))
        return runner

    def _end(self, runner: Runner, outcome: Outcome) -> None:
        if outcome.run_id is None:
            self.unsettled.append(outcome)
        self._ended.append((runner, outcome.task))
        if self._is_awaited:
            self._is_awaited = False
            self.wake.write()

    def _has_event_loop(self) -> bool:
        return True

    def _start_coroutines(self, starts: list[tuple[Runner, ClaimedTask]]) -> None:
        django_internals.route_sync_calls(event_loop.ROUTER)
        create_task = asyncio.get_running_loop().create_task
        for runner, task in starts:
            self.coroutines[runner] = create_task(self._run_coroutine(runner, task))

    async def _run_coroutine(self, runner: Runner, task: ClaimedTask) -> None:
        runner.interrupt = self.coroutines[runner].cancel
        outcome = await runner.execute_async(task)
        del self.coroutines[runner]
        self._end(runner, outcome)

    def pass_on_order(self, runner: Runner) -> None:
        if runner in self.coroutines:
            event_loop.get().loop.call_soon_threadsafe(
                lambda: runner.interrupt_if_ordered() if runner in self.coroutines else None
            )
        else:
            runner.interrupt_if_ordered()

    def _start_thread(self, runner: Runner, task: ClaimedTask) -> None:
        try:
            # The last one to have worked, so that a light load keeps few threads and connections.
            inbox = self._idle_threads.pop()
        except IndexError:
            inbox = SimpleQueue()
            try:
                threading.Thread(target=self._serve, args=[inbox], name="belfry-task", daemon=True).start()
            except RuntimeError as error:  # As at a container's limit of threads.
                logger.warning("Task %s has to wait for a thread: %s", task.id, error)
                self._end(runner, not_started(task, NO_THREAD_SECONDS))
                return
        inbox.put((runner, task))

    def _serve(self, inbox: SimpleQueue[tuple[Runner, ClaimedTask]]) -> None:
        sessions, thread = Sessions(), threading.get_ident()
        while True:
            try:
                runner, task = inbox.get(timeout=IDLE_THREAD_SECONDS)
            except Empty:
                # The loop may have popped this inbox just as the wait ran out, and is then about to put a
                # task in it. If this thread ended, that task would never run. So it waits again.
                with suppress(ValueError):
                    self._idle_threads.remove(inbox)
                    return sessions.close()
                continue
            runner.interrupt = partial(_raise_in_thread, thread)
            outcome = runner.execute(task, sessions)
            self._idle_threads.append(inbox)
            self._end(runner, outcome)


class PoolRunners(ConcurrentRunners):
    """The threads or greenlets of a Celery pool, which Belfry's tasks share with the broker's messages."""

    def __init__(self, rows: ProcessRows, pool: Any, free_places: Callable[[], int]) -> None:
        super().__init__(rows)
        self._pool = pool
        self._free_places = free_places

    def capacity(self, planner: Planner, most: float, *, gives_way: bool) -> Capacity:
        room = self._free_places() - self.busy.total()
        return PoolCapacity(planner.durations, room + 1, most=room)

    def _has_event_loop(self) -> bool:
        return False  # A coroutine takes a thread like any other task, which then waits for it.

    def _start_thread(self, runner: Runner, task: ClaimedTask) -> None:
        self._pool.apply_async(self._run, args=(runner, task), callback=lambda _: None)

    def _run(self, runner: Runner, task: ClaimedTask) -> None:
        sessions = Sessions.of_this_thread()
        if self._pool.is_green:
            from gevent import getcurrent

            runner.interrupt = partial(_raise_in_greenlet, getcurrent(), runner, task)
        else:
            runner.interrupt = partial(_raise_in_thread, threading.get_ident())
        outcome = runner.execute(task, sessions)
        if self._pool.is_green:
            sessions.close()  # The greenlet ends here.
        self._end(runner, outcome)


def _raise_in_thread(thread: int) -> None:
    """It takes effect between two bytecodes, so not before a call into C has returned."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Interrupted))


def _raise_in_greenlet(greenlet: Any, runner: Runner, task: ClaimedTask) -> None:
    greenlet.parent.loop.run_callback(lambda: runner.task is task and greenlet.throw(Interrupted))
