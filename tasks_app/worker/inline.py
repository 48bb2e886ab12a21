"""Running what is due on the caller's thread and connection, with no broker, no worker and no timeouts."""

from collections.abc import Callable

from django.db import DatabaseError, transaction

from tasks_app import observability
from tasks_app.batches import counters
from tasks_app.engine import queues
from tasks_app.engine.claiming.claim import Claimer, Remainder
from tasks_app.engine.database import db
from tasks_app.engine.database.db import sync_clock
from tasks_app.engine.enqueueing import future
from tasks_app.engine.gate import waking
from tasks_app.engine.settling import pending_endings
from tasks_app.engine.tasks import task_locks
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.worker.board import ProcessRows
from tasks_app.worker.capacity import Capacity, Durations
from tasks_app.worker.execute import Runner
from tasks_app.worker.sequence import TaskSequence


class InlineWorker:
    def __init__(self) -> None:
        self._claimer = Claimer("inline")
        self._durations = Durations()
        self._runner = Runner(ProcessRows().new_row())
        self._look = 0
        sync_clock()

    def run_claim(self, queue: str) -> list[Outcome] | None:
        """Run one claim and return its outcomes, or None if the queue has nothing ready."""
        capacity = Capacity(self._durations, self._look)
        claim = self._claimer.claim(queue, task_locks.new_token(), capacity)
        self._look = 2 * claim.handled
        if not claim.tasks:
            return None if claim.remainder is Remainder.NOTHING else claim.ended
        observability.prepare(name_tasks=False)
        sequence = TaskSequence(queue, claim, inline=True)
        ended = sequence.run(self._execute, lambda: False)
        self._durations.learn(ended)
        return claim.ended + ended

    def _execute(self, task: ClaimedTask) -> Outcome:
        if not db.in_transaction():
            return self._runner.execute(task, None)
        with transaction.atomic():  # The caller's transaction has to outlive a task whose query fails.
            outcome = self._runner.execute(task, None)
            try:
                db.query("SELECT 1")
            except DatabaseError:
                transaction.set_rollback(True)
        return outcome


def run_due(serves: Callable[[str], bool] = lambda queue: True) -> list[Outcome]:
    """Run due tasks, and those that they make due, until none is left. Return the outcomes in order."""
    worker = InlineWorker()
    ended: list[Outcome] = []
    while True:
        claims = [worker.run_claim(queue) for queue in due_queues() if serves(queue)]
        if all(claim is None for claim in claims) and not pending_endings.redeliver():
            return ended
        ended.extend(outcome for claim in claims for outcome in claim or ())


def due_queues() -> list[str]:
    make_ready()
    return queues.with_ready_tasks()


def make_ready() -> None:
    """Do what upkeep would to make tasks ready."""
    counters.end_finished()
    while future.move_due():
        pass
    waking.wake_all()
