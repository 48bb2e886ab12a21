"""Doing what features have registered with `hooks.every`, so that a slow duty delays no other."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tasks_app.engine import db, hooks
from tasks_app.engine.connection import own_connection

T = TypeVar("T")

SLOW_SECONDS = 0.1

logger = logging.getLogger("belfry")


def keep_doing(leaving: threading.Event) -> None:
    """Quick duties follow one another, and so need one connection. A slow one is left to its thread."""
    due = dict.fromkeys(hooks.duties, 0.0)
    under_way: dict[hooks.Duty, threading.Thread] = {}
    while not leaving.wait(max(min(due.values()) - time.monotonic(), 0)):
        duty = min(due, key=due.__getitem__)
        due[duty] = time.monotonic() + hooks.duties[duty]
        if duty not in under_way or not under_way[duty].is_alive():
            under_way[duty] = threading.Thread(target=contained, args=[duty], name="belfry-duty", daemon=True)
            under_way[duty].start()
            under_way[duty].join(SLOW_SECONDS)


def contained(duty: Callable[[], T]) -> T | None:
    """No failure ends upkeep or a beat: the duty simply comes up again."""
    with own_connection():
        try:
            return duty()
        except db.OUTAGES as error:
            logger.warning("Cannot use the database: %s", error)
        except Exception:
            logger.exception("%s failed.", duty.__qualname__)
        db.disconnect()
    return None
