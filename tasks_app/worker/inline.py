"""Running what is due in this very process, with no broker and no Celery worker."""

from collections.abc import Callable

from django.db import DatabaseError, transaction

from tasks_app.engine import db, future, owners, queues
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.gate import waking
from tasks_app.engine.outcomes import Outcome
from tasks_app.worker.drain import Drainer
from tasks_app.worker.execute import Executor


class SavepointExecutor(Executor):
    """For the caller's transaction, which has to outlive a task whose query fails."""

    def execute(self, task: ClaimedTask, clock_offset: float) -> Outcome:
        with transaction.atomic():
            outcome = super().execute(task, clock_offset)
            try:
                db.query("SELECT 1")
            except DatabaseError:
                transaction.set_rollback(True)
        return outcome


def run_due(
    serves: Callable[[str], bool] = lambda queue: True, drainer: Drainer | None = None
) -> list[Outcome]:
    """Run due tasks, and those that they make due, until none is left. Return the outcomes in order."""
    drainer = drainer or Drainer("inline", executor=SavepointExecutor if db.in_transaction() else Executor)
    endings: list[Outcome] = []
    while True:
        while future.move_due():
            pass
        waking.wake_all()
        batches = [drainer.run_batch(queue) for queue in queues.with_ready_tasks() if serves(queue)]
        if all(batch is None for batch in batches) and not owners.take_up():
            return endings
        endings.extend(ending for batch in batches for ending in batch or ())
