"""Counting starts. A claim comes before the start, so it counts the latest moment that it allows for one."""

import math
from collections import Counter
from collections.abc import Iterable

from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import BUCKETS
from tasks_app.engine.tasks.permits import Permit, StartMargin

MICROSECONDS = 1_000_000
BUCKETS_PER_WINDOW = 200
# A paced task is claimed up to this long before its start, which is more than it takes to wake and claim it.
PACE_LEAD_SECONDS = 0.05
_COLUMNS = "limit_key, until, starts, rate, task_id"


class Buckets(Counter[tuple[int, int]]):
    """Changes to the starts in buckets, by key and end."""

    def __init__(self) -> None:
        super().__init__()
        self.origins: dict[int, tuple[int, int]] = {}  # By key: its `rate` and `task_id`. See `RateBucket`.

    def note_origin(self, key: int, rate_name: str, task_id: int) -> None:
        if key not in self.origins:
            self.origins[key] = db.digest(rate_name), task_id

    def set_timer(self, key: int, moment: float) -> None:
        self[key, in_microseconds(moment)] += 0

    def refund(self, permits: Iterable[Permit]) -> None:
        for permit in permits:
            for key, until, _ in permit.counted:
                self[key, until] -= 1

    def count_real_start(self, permit: Permit, started: float) -> None:
        for key, until, window in permit.counted:
            if window and (sooner := bucket_end(started, window)) < until:
                self[key, until] -= 1
                self[key, sooner] += 1

    def statements(self) -> db.Statements:
        if not self:
            return ()
        # In one order, so that two writers cannot deadlock.
        changes = [(*at, n, *self.origins.get(at[0], (0, 0))) for at, n in sorted(self.items())]
        rows = db.dialect().number_rows(_COLUMNS, changes)
        return (
            f"""INSERT INTO {BUCKETS} ({_COLUMNS})
                SELECT limit_key, until, starts, nullif(rate, 0), nullif(task_id, 0) FROM {rows} WHERE true
                ON CONFLICT (limit_key, until) DO UPDATE SET starts = {BUCKETS}.starts + excluded.starts""",
        )


def in_microseconds(seconds: float) -> int:
    return math.ceil(seconds * MICROSECONDS)


def bucket_end(start: float, window: float) -> int:
    step = in_microseconds(window / BUCKETS_PER_WINDOW)
    return -(-in_microseconds(start + window) // step) * step


def time_to_start(window: float, round_trip: float) -> float:
    """How long a claimed task has. Its start counts as that late, so this is a small part of the window."""
    return min(max(window * 0.08, 0.02), 1) + 3 * round_trip + StartMargin.seconds


def advance_clock(seconds: float) -> None:
    """For tests, as if that much time had passed."""
    buckets = Buckets()
    for key, until, starts, rate, task_id in db.query(f"DELETE FROM {BUCKETS} RETURNING {_COLUMNS}"):
        buckets[key, until - in_microseconds(seconds)] = starts
        if rate:
            buckets.origins[key] = rate, task_id
    for statement in buckets.statements():
        db.query(statement)


def next_expiry(after: float) -> float | None:
    """For tests: when the first bucket leaves its window, in seconds like `after`."""
    [(until,)] = db.query(f"SELECT min(until) FROM {BUCKETS} WHERE until > {in_microseconds(after):d}")
    return int(until) / 10**6 if until else None


def take_expired(most: int) -> list[int]:
    """Remove buckets that have left their windows, and return the key of each."""
    sql = db.dialect()
    expired = f"""SELECT {sql.row_address} FROM {BUCKETS} WHERE until <= {sql.now_in_microseconds}
                  ORDER BY until LIMIT {most} {sql.skip_locked}"""
    statement = (
        f"DELETE FROM {BUCKETS} WHERE {sql.row_address} {sql.among_results(expired)} RETURNING limit_key"
    )
    return [key for (key,) in db.probe(statement)]
