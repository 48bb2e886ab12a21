"""Taking tasks from a queue, and saying what is left in it.

A claim reads the head of the queue, lets the gate decide, and locks what may start. Where a claimer keeps up
with a queue whose tasks have no limits, there is nothing to decide, and one statement does it all.
"""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Protocol

from django.db import Error, transaction

from tasks_app import conf
from tasks_app.engine.claiming import marks
from tasks_app.engine.claiming.heads import MIN_ROWS_TO_READ, Head
from tasks_app.engine.claiming.unlimited import UnlimitedTasks
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.database.db import Pipeline
from tasks_app.engine.database.dialects import TASKS
from tasks_app.engine.gate import decision as gate
from tasks_app.engine.gate import uniqueness, waking
from tasks_app.engine.gate.decision import Decision
from tasks_app.engine.gate.overrides import CurrentRules
from tasks_app.engine.gate.rates import Buckets
from tasks_app.engine.gate.rules import DueTask
from tasks_app.engine.settling.settle import settle
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome

# A claim keeps the lock of a limit for a moment. After this many tries, an open transaction must have it.
MAX_CONTENDED_CLAIMS = 25


class Remainder(Enum):
    """What a claim has left in its queue."""

    NOTHING = auto()
    MORE = auto()  # Another claim may well get some.
    CONTENDED = auto()  # Tasks under a limit that another claim is counting at this moment.
    NEEDS_RUNNER = auto()
    NEEDS_MAIN_THREAD = auto()


@dataclass
class Claim:
    token: int
    tasks: list[ClaimedTask] = field(default_factory=list)
    is_concurrent: bool = False  # Whether the tasks all start at once. If not, they run in sequence.
    is_marked: bool = False  # Whether each needs a start mark.
    ended: list[Outcome] = field(default_factory=list)  # Of tasks that had expired. They are settled.
    handled: int = 0  # The rows that it took, parked or ended.
    remainder: Remainder = Remainder.NOTHING


class Capacity(gate.Capacity, Protocol):
    """What a claim asks of a claimer, beside what the gate does."""

    is_concurrent: bool

    def share(self, task_type: str, options: str) -> float | None:
        """How much of the room one such task would fill, up to 1, or None if it would be refused."""

    def shortage(self) -> Remainder | None:
        """Why it has refused tasks, if it would refuse them in the next claim too."""


class OneTask:
    """The capacity of a claimer that is no worker."""

    rows_to_read = MIN_ROWS_TO_READ
    is_full = needs_mark = is_concurrent = False

    def take(self, task_type: str, options: str, alone: bool, size: int) -> bool:
        had_room, self.is_full = not self.is_full, True
        return had_room

    def starts_at_once(self, task_type: str, options: str) -> bool:
        return True

    def share(self, task_type: str, options: str) -> float | None:
        return 1

    def shortage(self) -> Remainder | None:
        return None


class Claimer:
    """Claims for one process. Given a type, it takes only tasks of that type.

    With no worker, as in `scheduler_db.task_lock`, no heartbeat covers its locks, so they expire by age.
    """

    def __init__(self, worker: str | None, only_type: str | None = None) -> None:
        self.worker = worker
        self._only_type = only_type
        self._rules = CurrentRules()
        self._unlimited = UnlimitedTasks()
        self._heads: dict[str, Head] = {}
        self._refusals: Counter[str] = Counter()

    def claim(self, queue: str, token: int, capacity: Capacity, *, with_celery_calls: bool = True) -> Claim:
        """`with_celery_calls` is False for a queue whose calls Celery would keep from this worker."""
        if queue not in self._heads:
            self._heads[queue] = Head(queue, self._only_type, self._rules)
        head = self._heads[queue]
        head.with_celery_calls = with_celery_calls
        lock = task_locks.Lock(token, task_locks.lock_key(conf.NODE_ID.value, os.getpid()), self.worker)
        claim = self._without_gate(head, lock, capacity) or self._through_gate(head, lock, capacity)
        claim.is_concurrent, claim.is_marked = capacity.is_concurrent, capacity.needs_mark
        if claim.remainder is not Remainder.NOTHING:
            claim.remainder = capacity.shortage() or claim.remainder
            self._unlimited.forget(queue)
        return claim

    def _without_gate(self, head: Head, lock: task_locks.Lock, capacity: Capacity) -> Claim | None:
        """Return None if the gate has to look at the queue."""
        if (taken := self._unlimited.take(head, lock, capacity.share)) is None:
            return None
        tasks, may_have_more = taken
        for task in tasks:
            capacity.take(task.type, task.stored_options, False, len(task.data))
        return Claim(
            lock.token,
            tasks,
            handled=len(tasks),
            remainder=Remainder.MORE if may_have_more else Remainder.NOTHING,
        )

    def _through_gate(self, head: Head, lock: task_locks.Lock, capacity: Capacity) -> Claim:
        claim, decision, queue = Claim(lock.token), Decision(lock.token, head.queue), head.queue
        try:
            with db.pipelined_transaction() as statements:
                rows, may_have_more = head.read(capacity.rows_to_read, statements)
                self._unlimited.learn(queue, rows)
                decision.decide(rows, self._rules.book, capacity)
                is_refused = decision.contended and not decision.handled
                self._refusals[queue] = self._refusals[queue] + 1 if is_refused else 0
                if self._refusals[queue] > MAX_CONTENDED_CLAIMS:
                    decision.parked, self._refusals[queue] = decision.contended, MAX_CONTENDED_CLAIMS
                claim.handled = decision.handled
                if may_have_more or claim.handled < len(rows):
                    claim.remainder = Remainder.MORE if claim.handled else Remainder.CONTENDED
                if capacity.needs_mark:
                    statements.defer(marks.first_mark(lock.token))
                claim.tasks = _lock(decision, lock, statements)
        except Error as error:
            if not (db_errors.is_transient(error) and decision.chosen) or db.in_transaction():
                raise
            claim.remainder = Remainder.MORE
            claim.tasks = db.retry_through_outages(lambda: task_locks.recover(decision.chosen, lock.token))
        self._follow_up(claim, decision)
        return claim

    def claim_by_id(self, task_id: int, key: int) -> ClaimedTask | None:
        """Take one task whose row the caller has locked, whatever its place in its queue."""
        claim = Claim(task_locks.new_token())
        decision = Decision(claim.token, queue=None)
        with transaction.atomic():
            rows = self._rules.read_with((f"SELECT {DueTask.columns()} FROM {TASKS} WHERE id = {task_id:d}",))
            decision.decide(rows, self._rules.book, OneTask())
            if decision.chosen:
                claim.tasks = _lock(decision, task_locks.Lock(claim.token, key, self.worker), Pipeline())
            else:
                transaction.set_rollback(True)  # Or the limits' locks would be kept until the caller commits.
        self._follow_up(claim, decision)
        return claim.tasks[0] if claim.tasks else None

    def _follow_up(self, claim: Claim, decision: Decision) -> None:
        if decision.permits:
            for task in claim.tasks:
                task.permit = decision.permits.get(task.id)
        if decision.ended:
            claim.remainder = Remainder.MORE
            waking.ignoring_outages(partial(self._end, claim, decision.ended))
        if decision.to_wake:
            claim.remainder = Remainder.MORE
            waking.after_commit(partial(waking.wake, decision.to_wake))

    def _end(self, claim: Claim, ended: dict[int, int | None]) -> None:
        """Settle the tasks that are over without a run of their own."""
        with db.transaction():
            free = f"SELECT id FROM {TASKS} WHERE id {db.among(ended)} {db.dialect().skip_locked}"
            ids = sorted(task_id for (task_id,) in db.query(free))
            tasks = task_locks.lock(ids, task_locks.new_token(), 0, self.worker)
            runs = {task_id: run_id for task_id, run_id in ended.items() if run_id}
            expired = [outcomes.expired(task) for task in tasks if task.id not in runs]
            absorbed = uniqueness.outcomes_like(runs, [task for task in tasks if task.id in runs])
            if tasks:
                uniqueness.record_leaders(settle(expired + absorbed))
        claim.ended = expired


def _lock(decision: Decision, lock: task_locks.Lock, statements: Pipeline) -> list[ClaimedTask]:
    statements.defer(*decision.statements())
    if not decision.chosen:
        return []
    return task_locks.lock(decision.chosen, *lock, statements, decision.in_sequence)


def hand_back(tasks: Sequence[ClaimedTask], alone: Sequence[int] = ()) -> None:
    """Return tasks of one claim that were not started, and what they took of any rate."""
    buckets = Buckets()
    buckets.refund(task.permit for task in tasks if task.permit)
    for task in tasks:
        task.permit = None  # If this call fails and is repeated, it is safer to return too little.
    task_locks.unlock([task.id for task in tasks], tasks[0].token, alone, first=buckets.statements())
