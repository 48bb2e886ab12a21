"""Every use of a private part of Celery's pools and of billiard. Each has a test that fails if it changes."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, TypeVar

import billiard
from billiard import pool as billiard_pool
from celery.platforms import EX_FAILURE
from celery.signals import worker_process_init
from celery.worker import state
from kombu.utils import functional

from tasks_app.worker.board import Board

T = TypeVar("T")

EX_RECYCLE: int = billiard_pool.EX_RECYCLE


class PoolSettings(NamedTuple):
    """What a pool process must know of its worker. A spawned one has inherited none of it."""

    time_limit: float | None
    soft_time_limit: float | None
    most_tasks: int | None  # In the life of the process, like the kilobytes.
    most_kilobytes: int | None
    main_pid: int


class JobPipe:
    """In a pool process: where the pool's jobs, which are the broker's messages, come from."""

    def __init__(self, worker: Any) -> None:
        self.descriptor: int = worker.inq._reader.fileno()
        self.is_shared: bool = worker.sigprotection  # The pool sets that if it has no event loop.
        self.receive: Callable[[], Any] = worker.wait_for_job
        self.must_restart: Callable[[], bool] = worker._shutdown.is_set if worker._shutdown else bool


class ProcessEntry:
    """While it is open, each new pool process runs Belfry's loop in the place of its wait for a job.

    A job that did so would need no private part. But the pool writes jobs only while the broker is up.
    """

    def __init__(self, board: Board, settings: PoolSettings) -> None:
        self._arguments = board, settings
        worker_process_init.connect(self._enter, weak=False)

    def __reduce__(self) -> tuple[type["ProcessEntry"], tuple[Board, PoolSettings]]:
        return ProcessEntry, self._arguments

    def close(self) -> None:
        worker_process_init.disconnect(self._enter)

    def _enter(self, **_: object) -> None:
        worker = billiard.current_process()._target  # type: ignore[attr-defined]
        jobs = JobPipe(worker)
        # Celery has only just asked the system to kill this process when the main one dies. If that was
        # killed between the fork and now, no signal will come, and we would stay behind for ever.
        _board, settings = self._arguments
        if os.getppid() != settings.main_pid:
            os._exit(EX_FAILURE)

        @cache  # Not before the pool has set up its signals, and a spawned process Django.
        def host() -> Any:
            from tasks_app.worker.hosts import PoolProcess

            return PoolProcess(*self._arguments, jobs)

        worker.wait_for_job = lambda: host().next_job()


@dataclass(frozen=True)
class WaitingJobs:
    """In the main process: the jobs that a pool with an event loop has yet to write to a process."""

    pool: Any
    hub: Any
    give_out: Callable[["WaitingJobs"], None]

    def __call__(self) -> None:
        self.give_out(self)

    def __bool__(self) -> bool:
        return bool(self.pool.outbound_buffer)

    def idle_processes(self) -> dict[int, int]:
        """Return the pipes of those that have no job, by pid."""
        pool = self.pool
        idle = pool._all_inqueues - pool._busy_workers - pool._active_writes
        return {process.pid: pipe for pipe, process in pool._fileno_to_inq.items() if pipe in idle}

    def write_next(self, pipe: int) -> None:
        """Celery checked for a revoke and an expiry when it took a process for free, maybe long ago."""
        waiting = self.pool.outbound_buffer
        while waiting and (request := state.requests.get(waiting[0].correlation_id)) and request.revoked():
            waiting.popleft().discard()
            self.pool._putlock.release()
        if waiting:
            self.hub.consolidate_callback([pipe])


def write_jobs_with(pool: Any, hub: Any, give_out: Callable[[WaitingJobs], None]) -> None:
    """Call that before each sleep of the hub, where the pool would write to any process that has no job."""
    pool._pool._registered_with_event_loop = True
    hub.on_tick.discard(getattr(pool._pool, "on_poll_start", None))
    hub.on_tick.add(WaitingJobs(pool._pool, hub, give_out))


def grow_if_needed(autoscaler: Any) -> None:
    """It looks by itself when it is time to shrink."""
    if autoscaler.qty > autoscaler.processes:
        autoscaler.maybe_scale()


def count_as_active(pool: Any, is_active: Callable[[int], bool]) -> None:
    """Keep a pool that shrinks from ending these processes, which are given by pid."""
    has_job = pool._pool._worker_active
    pool._pool._worker_active = lambda process: has_job(process) or is_active(process.pid)


def before_each_wait_for_broker(consumer: Any, work: Callable[[], float]) -> None:
    """For a consumer with no event loop. `work` returns how long the wait may last."""
    connect = consumer.connect

    def connect_and_adjust() -> Any:
        connection = connect()
        wait = connection.drain_events
        connection.drain_events = lambda timeout=None, **options: wait(timeout=work(), **options)
        return connection

    consumer.connect = connect_and_adjust


def outlive_killed_processes(pool: Any) -> None:
    """Celery gives up if a pool process has ended before the broker first answers, however long that takes.

    Only one that could not start is a reason to. One that was killed is replaced, as it would be later.
    """
    pool.did_start_ok = lambda: all(process.exitcode != EX_FAILURE for process in pool._pool._pool)


def track_ending_processes_again(pool: Any) -> None:
    """Keep a process that is ending from crashing the worker as that connects to the broker again.

    The pool forgets a process's sentinel once that is readable, which is a moment before the process can be
    reaped. If a hub is registered before the pool's next look, it is given None for that descriptor.
    """
    register = pool._pool.register_with_event_loop

    def track_and_register(hub: Any) -> None:
        for process in pool._pool._pool:
            if vars(process).get("_sentinel_poll", ...) is None:
                del process._sentinel_poll
        register(hub)

    pool._pool.register_with_event_loop = track_and_register


def let_greenlets_run_between_connection_attempts() -> None:
    """Kombu may be imported before gevent has replaced `time.sleep`, and then keeps the one that blocks.

    While the broker is down, its pauses between attempts would stop every greenlet, and so every task.
    """
    vars(functional)["sleep"] = time.sleep


def forks(pool: Any) -> bool:
    """Celery says so unless it is told otherwise, but on macOS billiard spawns all the same."""
    return bool(pool.forking_enable) and forks_by_default()


def forks_by_default() -> bool:
    return bool(billiard.get_start_method() == "fork")


def send_to_spawned_processes(pool: Any, *values: object) -> None:
    """Have the values unpickled in each process as it starts, which is when descriptors can be passed."""
    app, hostname = pool.options["initargs"]
    pool.options["initargs"] = app, _Carrier(hostname, values)


class _Carrier:
    def __init__(self, *parts: object) -> None:
        self._parts = parts

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return _first, self._parts


def _first(first: T, *_: object) -> T:
    return first


def on_cold_shutdown(worker: Any, callback: Callable[[], None]) -> None:
    """Celery waits for the pool before any signal says that the shutdown is cold."""
    wait = worker.wait_for_soft_shutdown

    def wait_and_call() -> None:
        callback()
        wait()

    worker.wait_for_soft_shutdown = wait_and_call


def add_to_demand(autoscaler: Any, demand: Callable[[], int]) -> None:
    """The autoscaler counts only the messages that the worker has reserved."""
    usual = type(autoscaler)
    qty = property(lambda self: usual.qty.fget(self) + demand())
    autoscaler.__class__ = type(usual.__name__, (usual,), {"qty": qty})
