"""Running what is due in this very process, with no broker and no Celery worker."""

from collections.abc import Callable

from tasks_app.engine import future, limits, queues
from tasks_app.engine.drain import Drainer
from tasks_app.engine.outcomes import Outcome


def run_due(drainer: Drainer, serves: Callable[[str], bool] = lambda queue: True) -> list[Outcome]:
    """Run due tasks, and those that they make due, until none is left. Return the outcomes in order."""
    endings: list[Outcome] = []
    while True:
        while future.move_due():
            pass
        limits.promote_where_there_is_room()
        batches = [drainer.run_batch(queue) for queue in queues.with_ready_tasks() if serves(queue)]
        if all(batch is None for batch in batches):
            return endings
        endings.extend(ending for batch in batches for ending in batch or ())
