"""Taking tasks: read the head of a queue, let the gate decide, and lock what may start."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from django.db import Error, transaction

from tasks_app import conf
from tasks_app.engine import claimed, db, db_errors, marks, outcomes
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.dialects import TASKS
from tasks_app.engine.gate import uniqueness, waking
from tasks_app.engine.gate.decision import Capacity as Capacity
from tasks_app.engine.gate.decision import Decision
from tasks_app.engine.gate.overrides import CurrentRules
from tasks_app.engine.gate.rates import Buckets
from tasks_app.engine.gate.rules import Due
from tasks_app.engine.heads import SMALLEST_LOOK, Head
from tasks_app.engine.outcomes import Outcome
from tasks_app.engine.settle import settle

# A claim keeps the lock of a limit for a moment. After this many tries, an open transaction must have it.
PATIENCE = 25


@dataclass
class Claim:
    token: int
    tasks: list[ClaimedTask] = field(default_factory=list)
    ended: list[Outcome] = field(default_factory=list)  # Of tasks that had expired. They are settled.
    more_waiting: bool = False
    handled: int = 0  # The rows that it took, parked or ended.


class OneTask:
    """The capacity of a claimer that is no worker."""

    look = SMALLEST_LOOK
    is_full = needs_mark = False

    def take(self, task_type: str, options: str, alone: bool, size: int) -> bool:
        had_room, self.is_full = not self.is_full, True
        return had_room

    def starts_at_once(self, task_type: str, options: str) -> bool:
        return True


class Claimer:
    """Claims for one process. With no worker, its locks are by hand. With a type, it takes only that."""

    def __init__(self, worker: str | None, only_type: str | None = None) -> None:
        self.worker = worker
        self._only_type = only_type
        self._rules = CurrentRules()
        self._heads: dict[str, Head] = {}
        self._refusals: Counter[str] = Counter()

    def claim(self, queue: str, token: int, capacity: Capacity, *, with_celery_calls: bool = True) -> Claim:
        """`with_celery_calls` is False for a queue whose calls Celery would keep from this worker."""
        if queue not in self._heads:
            self._heads[queue] = Head(queue, self._only_type, self._rules)
        claim, decision = Claim(token), Decision(token, queue)
        try:
            with db.piggyback_transaction() as (begin, commit):
                rows, may_have_more = self._heads[queue].read(
                    capacity.look, begin, with_celery_calls=with_celery_calls
                )
                decision.decide(rows, self._rules.book, capacity)
                is_refused = decision.contended and not decision.handled
                self._refusals[queue] = self._refusals[queue] + 1 if is_refused else 0
                if self._refusals[queue] > PATIENCE:
                    decision.parked, self._refusals[queue] = decision.contended, PATIENCE
                claim.handled = decision.handled
                claim.more_waiting = may_have_more or claim.handled < len(rows)
                rest = (marks.first_mark(token), *commit) if capacity.needs_mark else commit
                claim.tasks = self._lock(decision, claimed.lock_key(conf.NODE_ID.value, os.getpid()), rest)
        except Error as error:
            if not (db_errors.is_transient(error) and decision.chosen) or db.in_transaction():
                raise
            claim.more_waiting = True
            claim.tasks = db.persistently(lambda: claimed.recover(decision.chosen, token))
        self._follow_up(claim, decision)
        return claim

    def claim_by_id(self, task_id: int, key: int) -> ClaimedTask | None:
        """Take one task whose row the caller has locked, whatever its place in its queue."""
        claim = Claim(claimed.new_token())
        decision = Decision(claim.token, queue=None)
        with transaction.atomic():
            rows = self._rules.read_with((f"SELECT {Due.columns()} FROM {TASKS} WHERE id = {task_id:d}",))
            decision.decide(rows, self._rules.book, OneTask())
            if decision.chosen:
                claim.tasks = self._lock(decision, key, commit=())
            else:
                transaction.set_rollback(True)  # Or the limits' locks would be kept until the caller commits.
        self._follow_up(claim, decision)
        return claim.tasks[0] if claim.tasks else None

    def _lock(self, decision: Decision, key: int, commit: db.Statements) -> list[ClaimedTask]:
        rest = (*decision.statements(), *commit)
        if decision.chosen:
            return claimed.lock(decision.chosen, decision.token, key, self.worker, rest, decision.in_sequence)
        if rest:
            db.script(rest)
        return []

    def _follow_up(self, claim: Claim, decision: Decision) -> None:
        if decision.permits:
            for task in claim.tasks:
                task.permit = decision.permits.get(task.id)
        if decision.ended:
            claim.more_waiting = True
            waking.if_possible(partial(self._end, claim, decision.ended))
        if decision.to_wake:
            claim.more_waiting = True
            waking.after_commit(partial(waking.wake, decision.to_wake))

    def _end(self, claim: Claim, ended: dict[int, int | None]) -> None:
        """Settle the tasks that are over without a run of their own."""
        with db.transaction():
            free = f"SELECT id FROM {TASKS} WHERE id {db.among(ended)} {db.dialect().skip_locked}"
            ids = sorted(task_id for (task_id,) in db.query(free))
            tasks = claimed.lock(ids, claimed.new_token(), 0, self.worker)
            runs = {task_id: run_id for task_id, run_id in ended.items() if run_id}
            expired = [outcomes.expired(task) for task in tasks if task.id not in runs]
            absorbed = uniqueness.outcomes_like(runs, [task for task in tasks if task.id in runs])
            if tasks:
                uniqueness.record_leaders(settle(expired + absorbed))
        claim.ended = expired


def hand_back(tasks: Sequence[ClaimedTask], alone: Sequence[int] = ()) -> None:
    """Return tasks of one claim that were not started, and what they took of any rate."""
    buckets = Buckets()
    buckets.refund(task.permit for task in tasks if task.permit)
    for task in tasks:
        task.permit = None  # If this call fails and is repeated, it is safer to return too little.
    claimed.unlock([task.id for task in tasks], tasks[0].token, alone, first=buckets.statements())
