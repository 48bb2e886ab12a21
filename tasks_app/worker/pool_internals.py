"""Every use of a private part of Celery's pools and of billiard. Each has a test that fails if it changes."""

from collections.abc import Callable
from typing import Any, TypeVar

import billiard
from billiard import pool as billiard_pool
from celery.platforms import EX_FAILURE

T = TypeVar("T")

EX_RECYCLE: int = billiard_pool.EX_RECYCLE


def lift_time_limits(job: Any) -> None:
    """The worker's time limits are for one Celery task. A turn has many, each with its own timeout."""
    job._timeout = job._soft_timeout = None


def outlive_killed_processes(pool: Any) -> None:
    """Celery gives up if a pool process has ended before the broker first answers, however long that takes.

    Only one that could not start is a reason to. One that was killed is replaced, as it would be later.
    """
    pool.did_start_ok = lambda: all(process.exitcode != EX_FAILURE for process in pool._pool._pool)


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
