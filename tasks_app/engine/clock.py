"""The database's time without a round trip, for a process that runs tasks."""

import time
from datetime import UTC, datetime

from tasks_app.engine import db

offset = 0.0  # Added to time.monotonic(), this gives the database's clock.


def set_clock() -> None:
    global offset
    offset = db.now().timestamp() - time.monotonic()


def now() -> datetime:
    return datetime.fromtimestamp(time.monotonic() + offset, UTC)
