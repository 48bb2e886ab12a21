"""Doing what features have registered with `duties.every`, so that a slow duty delays no other."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from itertools import chain, compress
from typing import Any, TypeVar

from django.db import connection

from tasks_app.core import features
from tasks_app.engine import duties
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.database.connection import engine_connection_as_default

T = TypeVar("T")

SLOW_SECONDS = 0.1
TOGETHER_SECONDS = 0.1  # Duties that come up so close to one another share one look for work.

logger = logging.getLogger("belfry")


def run_duties(leaving: threading.Event) -> None:
    """Quick duties follow one another, and so need one connection. A slow one is left to its thread."""
    features.load()
    due = dict.fromkeys(duties.registered, 0.0)
    under_way: dict[duties.Duty, Future[None]] = {}
    threads = ThreadPoolExecutor(len(due), "belfry-duty")
    while not leaving.wait(max(min(due.values()) - time.monotonic(), 0)):
        now = time.monotonic()
        come_up = tuple(duty for duty, moment in due.items() if moment <= now + TOGETHER_SECONDS)
        due |= {duty: now + duties.registered[duty].seconds for duty in come_up}
        for duty in run_and_log_errors(partial(_with_work, come_up)) or ():
            if duty not in under_way or under_way[duty].done():
                under_way[duty] = threads.submit(run_and_log_errors, duty)
                wait([under_way[duty]], SLOW_SECONDS)
    threads.shutdown(wait=False)


def _with_work(duties: tuple[duties.Duty, ...]) -> list[duties.Duty]:
    tests, parameters = zip(*map(_test_for_work, duties), strict=True)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {', '.join(tests)}", [*chain(*parameters)])
        return [*compress(duties, cursor.fetchone())]


@cache
def _test_for_work(duty: duties.Duty) -> tuple[str, list[Any]]:
    """Compiling a queryset takes several times as long as asking the database."""
    queries = [
        rows.order_by().values("pk").query.sql_with_params() for rows in duties.registered[duty].if_any
    ]
    test = " OR ".join(f"EXISTS ({sql})" for sql, _ in queries) or "true"
    return test, [value for _, values in queries for value in values]


def run_and_log_errors(duty: Callable[[], T]) -> T | None:
    """No failure ends upkeep or a beat: the duty simply comes up again."""
    with engine_connection_as_default():
        try:
            return duty()
        except Exception as error:
            if db_errors.is_transient(error):
                logger.warning("Cannot use the database: %s", error)
            else:
                logger.exception("%s failed.", getattr(duty, "__qualname__", "A duty"))
        db.disconnect()
    return None
