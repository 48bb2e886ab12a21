"""An answer in time, even from a frozen database, whose driver would wait for ever."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from threading import BoundedSemaphore, Thread
from time import monotonic
from typing import TypeVar

from django.db import OperationalError, connection, connections

from tasks_app import conf
from tasks_app.engine.database import db
from tasks_app.engine.database.connection import engine_connection_as_default

T = TypeVar("T")

TIMEOUT = conf.Setting("SCHEDULER_HEALTH_TIMEOUT", conf.Seconds, 5.0)

# Abandoned threads each keep a connection until the database answers, so they must not pile up.
_threads = BoundedSemaphore(4)


def promptly(work: Callable[[], T]) -> T:
    """Return the result of work that only takes a moment, or raise OperationalError once it is late."""
    if db.in_transaction():
        return work()  # Another thread's connection would not see what this one has written.
    deadline = monotonic() + TIMEOUT.value
    outcome: Future[T] = Future()
    if _threads.acquire(timeout=TIMEOUT.value):
        # A pool's threads would keep the process from ending.
        Thread(target=_answer, args=(outcome, work), daemon=True).start()
    try:
        return outcome.result(deadline - monotonic())
    except TimeoutError:
        raise OperationalError(f"No answer within {TIMEOUT.value:g} s.") from None


def _answer(outcome: Future[T], work: Callable[[], T]) -> None:
    try:
        # Belfry hangs up on a server that stays silent, so the thread does not keep its place for ever.
        with engine_connection_as_default(), closing(connection):
            outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)
    finally:
        _threads.release()
        connections.close_all()
