"""Choosing what a process runs next: the head of a queue, as much as should take a moment."""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from tasks_app import conf
from tasks_app.engine import claimed, db, limits
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.dialects import QUEUES, TASKS
from tasks_app.engine.outcomes import Outcome

BATCH_SECONDS = 0.05
BATCH_ROWS = 1000
BATCH_BYTES = 8 * 1024 * 1024
SMALLEST_LOOK = 8
# A claim keeps the lock of a limit for a moment. After this many tries, an open transaction must have it.
PATIENCE = 10


@dataclass
class Claim:
    token: int
    tasks: list[ClaimedTask] = field(default_factory=list)
    more_waiting: bool = False
    # Added to time.monotonic(), this gives the database's clock.
    clock_offset: float = 0.0


class Claimer:
    """Claims for one process, and remembers how long each type has taken it lately."""

    def __init__(self, worker: str) -> None:
        self.worker = worker
        self._seconds: dict[str, float] = {}
        self._look = SMALLEST_LOOK
        self._refusals: Counter[str] = Counter()
        self._skew: float | None = None

    def set_clock(self) -> None:
        """Compare this machine's clock with the database's, at a moment when no task waits for it."""
        self._skew = db.now().timestamp() - time.time()

    def claim(self, queue: str, token: int) -> Claim:
        if self._skew is None:
            self.set_clock()
        claim = Claim(token, clock_offset=(self._skew or 0) + time.time() - time.monotonic())
        chosen: list[int] = []
        try:
            with db.piggyback_transaction() as (begin, commit):
                candidates = db.script((*begin, _head_of_queue()), queue=queue, look=self._look)
                chosen, blocked = self._choose(candidates)
                handled = len(chosen) + len(blocked)
                claim.more_waiting = handled < len(candidates) or handled == self._look
                self._look = min(max(2 * handled, SMALLEST_LOOK), BATCH_ROWS)
                self._refusals[queue] = self._refusals[queue] + 1 if candidates and not handled else 0
                if self._refusals[queue] > PATIENCE:
                    chosen, blocked = self._choose_behind(candidates, queue)
                if blocked:
                    limits.park(blocked)
                if chosen:
                    key = claimed.lock_key(conf.NODE_ID.value, os.getpid())
                    claim.tasks = claimed.lock(chosen, token, key, self.worker, commit)
                else:
                    db.script(commit)
        except db.OUTAGES:
            if not chosen:
                raise
            claim.more_waiting = True
            claim.tasks = db.persistently(lambda: claimed.recover(chosen, token))
        return claim

    def learn(self, outcomes: list[Outcome]) -> None:
        durations = defaultdict(list)
        for outcome in outcomes:
            durations[outcome.task.type].append(outcome.duration or 0.0)
        for task_type, seconds in durations.items():
            mean = sum(seconds) / len(seconds)
            # Slowness is believed at once, and speed by degrees.
            self._seconds[task_type] = max(mean, (mean + self._seconds.get(task_type, mean)) / 2)

    def _choose(self, candidates: list[db.Row]) -> tuple[list[int], list[int]]:
        """Return the ids to run, and those to park because their limit is full."""
        keys = list(dict.fromkeys(row[4] for row in candidates if row[4] is not None))
        ours = limits.try_lock(keys[: limits.MAX_KEYS_AT_ONCE]) if keys else set()
        running = limits.count_running() if ours else Counter()
        ahead: Counter[int] = Counter()
        chosen: list[int] = []
        blocked: list[int] = []
        seconds, size = 0.0, 0
        for task_id, task_type, alone, data_size, key, name, limit in candidates:
            if key is not None:
                if key not in ours:
                    continue
                ahead[key] += 1
                if running[task_type, name] + ahead[key] > limit:
                    blocked.append(task_id)
                    continue
                if ahead[key] > 1:
                    continue  # A batch runs in turn, so a second place is of more use to another process.
            estimate = math.inf if alone else self._seconds.get(task_type, math.inf)
            size += data_size
            # A task joins if at least half of it fits.
            if chosen and (seconds + estimate / 2 >= BATCH_SECONDS or size > BATCH_BYTES):
                break
            seconds += estimate
            chosen.append(task_id)
        return chosen, blocked

    def _choose_behind(self, refused: list[db.Row], queue: str) -> tuple[list[int], list[int]]:
        """Like `_choose`, past all the tasks whose limits are in other hands."""
        taken = {row[4] for row in refused}
        while candidates := db.query(_head_of_queue(taken), queue=queue, look=SMALLEST_LOOK):
            if any(choice := self._choose(candidates)):
                return choice
            taken |= {row[4] for row in candidates}
        return [], []


def _head_of_queue(but_for_limits: Collection[int] = ()) -> str:
    sql = db.dialect()
    others = f"AND (limit_key {db.among(but_for_limits)}) IS NOT TRUE" if but_for_limits else ""
    return f"""
        SELECT id, type, alone, {sql.data_size}, limit_key, name, max_running FROM {TASKS}
        WHERE queue = %(queue)s AND lock_token IS NULL AND NOT parked {others}
          AND NOT EXISTS (SELECT 1 FROM {QUEUES} WHERE name = %(queue)s AND paused)
        ORDER BY priority DESC, id LIMIT %(look)s {sql.skip_locked}
    """
