"""Choosing what a process runs next: the head of a queue, as much as should take a moment."""

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from tasks_app import conf
from tasks_app.engine import claimed, db, limits
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.dialects import QUEUES, TASKS

SMALLEST_LOOK = 8
# A claim keeps the lock of a limit for a moment. After this many tries, an open transaction must have it.
PATIENCE = 10


class Capacity(Protocol):
    """What a claimer has room for. It serves one claim, and is offered the tasks that may start, in order."""

    look: int  # How many rows at the head of the queue are worth reading.
    is_full: bool

    def take(self, task_type: str, options: str, alone: bool, size: int) -> bool:
        """Make room for a task, or refuse it. `options` is JSON, and `size` is that of its arguments."""

    def starts_at_once(self, task_type: str, options: str) -> bool:
        """Whether such a task would get a slot, and not wait for the tasks before it in the claim."""


@dataclass
class Claim:
    token: int
    tasks: list[ClaimedTask] = field(default_factory=list)
    more_waiting: bool = False
    handled: int = 0  # The rows that it took or parked.


class Claimer:
    def __init__(self, worker: str) -> None:
        self.worker = worker
        self._refusals: Counter[str] = Counter()

    def claim(self, queue: str, token: int, capacity: Capacity) -> Claim:
        claim = Claim(token)
        chosen: list[int] = []
        try:
            with db.piggyback_transaction() as (begin, commit):
                candidates = db.script((*begin, _head_of_queue()), queue=queue, look=capacity.look)
                chosen, blocked = self._choose(candidates, capacity)
                claim.handled = handled = len(chosen) + len(blocked)
                claim.more_waiting = handled < len(candidates) or handled == capacity.look
                self._refusals[queue] = self._refusals[queue] + 1 if candidates and not handled else 0
                if self._refusals[queue] > PATIENCE:
                    chosen, blocked = self._choose_behind(candidates, queue, capacity)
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

    def _choose(self, candidates: list[db.Row], capacity: Capacity) -> tuple[list[int], list[int]]:
        """Return the ids to run, and those to park because their limit is full."""
        keys = list(dict.fromkeys(row[4] for row in candidates if row[4] is not None))
        ours = limits.try_lock(keys[: limits.MAX_KEYS_AT_ONCE]) if keys else set()
        running = limits.count_running() if ours else Counter()
        ahead: Counter[int] = Counter()
        chosen: list[int] = []
        blocked: list[int] = []
        for task_id, task_type, alone, data_size, key, name, limit, options in candidates:
            if key is not None:
                if key not in ours:
                    continue
                ahead[key] += 1
                if running[task_type, name] + ahead[key] > limit:
                    blocked.append(task_id)
                    continue
                if ahead[key] > 1 and not capacity.starts_at_once(task_type, options):
                    continue  # A batch runs in turn, so a second place is of more use to another process.
            if capacity.take(task_type, options, alone, data_size):
                chosen.append(task_id)
            elif capacity.is_full:
                break
        return chosen, blocked

    def _choose_behind(
        self, refused: list[db.Row], queue: str, capacity: Capacity
    ) -> tuple[list[int], list[int]]:
        """Like `_choose`, past all the tasks whose limits are in other hands."""
        taken = {row[4] for row in refused} - {None}
        while candidates := db.query(_head_of_queue(taken), queue=queue, look=SMALLEST_LOOK):
            if any(choice := self._choose(candidates, capacity)):
                return choice
            if any(row[4] is None for row in candidates):
                break  # It is the claimer that has no room.
            taken |= {row[4] for row in candidates}
        return [], []


def _head_of_queue(but_for_limits: Collection[int] = ()) -> str:
    sql = db.dialect()
    others = f"AND (limit_key {db.among(but_for_limits)}) IS NOT TRUE" if but_for_limits else ""
    return f"""
        SELECT id, type, alone, {sql.data_size}, limit_key, name, max_running, options FROM {TASKS}
        WHERE queue = %(queue)s AND lock_token IS NULL AND NOT parked {others}
          AND NOT EXISTS (SELECT 1 FROM {QUEUES} WHERE name = %(queue)s AND paused)
        ORDER BY priority DESC, id LIMIT %(look)s {sql.skip_locked}
    """
