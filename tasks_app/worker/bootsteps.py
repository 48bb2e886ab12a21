"""The steps that start and stop the loop with a Celery worker. Each kind of pool has its own."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

from celery import bootsteps
from celery.worker import state
from kombu.asynchronous import Hub

from tasks_app.worker import hosts, pool_internals
from tasks_app.worker.board import Board
from tasks_app.worker.loop import Loop
from tasks_app.worker.pipes import is_readable
from tasks_app.worker.runners import PoolRunners

LOOK_SECONDS = 0.25
SOLO_SECONDS = 0.05


class _Step(bootsteps.StartStopStep):
    """It starts after the pool and before the consumer, which may wait for the broker for any time."""

    requires = ("tasks_app.worker.lifecycle:Presence",)

    def include_if(self, parent: Any) -> bool:
        return getattr(parent, "belfry_step", None) is type(self)

    def create(self, parent: Any) -> None:
        self._worker = parent
        self._board: Board = parent.belfry.board

    def _while_connecting(self, meanwhile: Callable[[Callable[[], bool]], None]) -> None:
        """Have the main thread do something else for as long as the broker cannot be reached."""
        consumer = self._worker.consumer
        connect = consumer.ensure_connected
        latest_start = None

        def connect_on_a_thread(connection: Any) -> Any:
            nonlocal latest_start
            # consumer.connection cannot tell which one this is: Celery 5.5 leaves the lost one there.
            if consumer.restart_count == latest_start:  # A further one, for events.
                return connect(connection)
            latest_start = consumer.restart_count
            outcome: Future[Any] = Future()
            thread = threading.Thread(target=_fulfil, args=(outcome, connect, connection), daemon=True)
            thread.start()
            thread.join(LOOK_SECONDS)
            # A broker that is full lets each attempt connect at once, and fails it a moment later.
            not_before = time.monotonic() + (LOOK_SECONDS if consumer.restart_count > 0 else 0)

            def is_over() -> bool:
                state.maybe_shutdown()
                return outcome.done() and time.monotonic() >= not_before

            if not is_over():
                meanwhile(is_over)
            return outcome.result()

        consumer.ensure_connected = connect_on_a_thread


class Prefork(_Step):
    """The pool's processes run the loop by themselves. This keeps the pool alive, and its messages moving."""

    name = "belfry.Prefork"

    def create(self, parent: Any) -> None:
        super().create(parent)
        settings = pool_internals.PoolSettings(
            parent.time_limit,
            parent.soft_time_limit,
            parent.max_tasks_per_child,
            parent.max_memory_per_child,
            main_pid=os.getpid(),
        )
        self._entry = pool_internals.ProcessEntry(self._board, settings)
        if not pool_internals.forks(parent.pool):
            parent.belfry.may_fork = False
            pool_internals.send_to_spawned_processes(parent.pool, self._entry)
        if parent.autoscaler:
            pool_internals.add_to_demand(parent.autoscaler, self._demand)

    def start(self, parent: Any) -> None:
        pool_internals.count_as_active(parent.pool, self._board.holds_tasks)
        if parent.use_eventloop:  # Otherwise the pool has threads of its own.
            pool_internals.track_ending_processes_again(parent.pool)
            self._while_connecting(self._tend_pool)

    def register_with_event_loop(self, parent: Any, hub: Hub) -> None:
        pool_internals.write_jobs_with(parent.pool, hub, self._give_out_messages)
        hub.add_reader(self._board.vacancies.fileno(), self._board.vacancies.read)
        if parent.autoscaler:
            hub.call_repeatedly(LOOK_SECONDS, pool_internals.grow_if_needed, parent.autoscaler)

    def stop(self, parent: Any) -> None:
        self._entry.close()

    terminate = stop

    def _give_out_messages(self, jobs: pool_internals.WaitingJobs) -> None:
        """Write each waiting message to a process that is free. One that becomes so ends the hub's sleep."""
        # We set the flag and then try the locks, while a process frees its lock and then reads the flag. In
        # the other order, a process could become free after our try, see no flag and not wake us, and the
        # message would wait beside an idle process.
        self._board.messages_wait = bool(jobs)
        if not jobs:
            return
        # One that looks after shell steps comes last, since a message's time limit would kill them too.
        pipes = jobs.idle_processes()
        for pid in sorted(pipes, key=self._board.holds_tasks):
            with self._board.reserved(pid) as is_free:
                if is_free:
                    jobs.write_next(pipes[pid])
            if not jobs:
                break
        self._board.messages_wait = bool(jobs)

    def _tend_pool(self, is_connected: Callable[[], bool]) -> None:
        """Only a running hub replaces the processes that end, and Celery's own waits for the broker."""
        with closing(Hub()) as hub:
            self._worker.pool.register_with_event_loop(hub)
            self.register_with_event_loop(self._worker, hub)
            hub.call_repeatedly(LOOK_SECONDS, lambda: None)
            while not is_connected():
                hub.run_once()

    def _demand(self) -> int:
        """How many processes the stored tasks could use."""
        busy = sum(bool(rows.token_prefix) for rows in self._board.processes())
        return busy + is_readable(self._board.ready_queues.fileno())


class SharedProcess(_Step):
    """For a pool of threads or greenlets, whose places the stored tasks share with the broker's messages."""

    name = "belfry.SharedProcess"
    _thread: threading.Thread | None = None
    _loop: Loop | None = None

    def start(self, parent: Any) -> None:
        if parent.pool.is_green:
            pool_internals.let_greenlets_run_between_connection_attempts()
        self._thread = threading.Thread(target=self._run, name="belfry-loop")
        self._thread.start()

    def stop(self, parent: Any) -> None:
        if self._loop:
            self._loop.wake()
        if self._thread:
            self._thread.join()

    def _run(self) -> None:
        pool = self._worker.pool
        runners = partial(
            PoolRunners, pool=pool, free_places=lambda: pool.limit - len(state.reserved_requests)
        )
        with hosts.open_loop(self._board, hosts.OwnThread(self._board), runners) as self._loop:
            self._loop.run()


class Solo(_Step):
    """The worker's one thread runs the loop between its looks at the broker."""

    name = "belfry.Solo"

    def create(self, parent: Any) -> None:
        super().create(parent)
        self._opened = ExitStack()

    def start(self, parent: Any) -> None:
        self._loop = self._opened.enter_context(hosts.open_loop(self._board, hosts.Solo()))
        self._while_connecting(self._run_until)
        if not parent.use_eventloop:
            pool_internals.before_each_wait_for_broker(parent.consumer, self._run_briefly)

    def register_with_event_loop(self, parent: Any, hub: Hub) -> None:
        hub.add_reader(self._board.ready_queues.fileno(), self._loop.run)
        hub.call_repeatedly(LOOK_SECONDS, self._collect)

    def stop(self, parent: Any) -> None:
        self._opened.close()

    terminate = stop

    def _collect(self) -> None:
        if self._loop.has_tasks:
            self._loop.run()

    def _run_briefly(self) -> float:
        """Return how long the thread may then wait for the broker."""
        self._loop.run()
        return 0.001 if is_readable(self._board.ready_queues.fileno()) else SOLO_SECONDS

    def _run_until(self, is_connected: Callable[[], bool]) -> None:
        while not is_connected():
            time.sleep(self._run_briefly())


def _fulfil(future: Future[Any], function: Callable[..., Any], *args: Any) -> None:
    try:
        future.set_result(function(*args))
    except BaseException as error:
        future.set_exception(error)
