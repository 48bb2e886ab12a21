"""What a beat and a worker would do now, in a process that then exits."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from django.db.models.functions import Now

from tasks_app import conf, notifications
from tasks_app.core import registry
from tasks_app.engine import duties, hooks, recurrence
from tasks_app.engine.claiming import rescue
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.queues import with_ready_tasks
from tasks_app.engine.settling import pending_endings
from tasks_app.jobs.scheduling import service
from tasks_app.models import FutureTask
from tasks_app.models.runs import FAILURES, RunStatus
from tasks_app.worker import hosts, inline
from tasks_app.worker.board import Board
from tasks_app.worker.loop import Loop
from tasks_app.worker.supervisor import UpkeepSupervisor

LOOK_SECONDS = 0.25
LONGEST_STAY = 5  # In lock timeouts. A gap in the heartbeats makes upkeep start counting again.


class Report(NamedTuple):
    fired: int
    ran: int
    failed: int
    mailed: int


def tick(queues: Sequence[str] = ()) -> Report:
    registry.discover()
    service.declare()
    reviewed_id = 0
    while reviewed_id := service.review(reviewed_id):
        pass
    fired = recurrence.fire_all_due()
    rescue.free_expired_hand_locks()
    # Upkeep would be cut short in the middle of a duty, such as sending a mail, so those are done below.
    with (
        UpkeepSupervisor(f"tick@{conf.host_name()}", queues=queues, does_duties=False) as supervisor,
        hosts.open_loop(board := supervisor.board, hosts.UntilIdle(board)) as loop,
    ):
        ran = _run_due(loop, board)
        _stay_for_rescue()
        ran += _run_due(loop, board)
    hosts.close_process()
    mailed = notifications.send_pending()
    for duty in duties.registered:
        duty()
    return Report(fired, len(ran), sum(status in FAILURES for status in ran), mailed)


def _run_due(loop: Loop, board: Board) -> list[RunStatus]:
    """Run what is due, and all that it makes due, and return how each attempt ended."""
    ran: list[RunStatus] = []
    hooks.after_settling.append(lambda endings: ran.extend(ending.status for ending in endings))
    try:
        while True:
            before = len(ran)
            board.ready_queues.add(_due_queues())
            loop.run()
            if len(ran) == before and not pending_endings.redeliver():
                return ran
    finally:
        hooks.after_settling.pop()


def _due_queues() -> list[str]:
    """Upkeep makes tasks ready too. Those that it has in hand would be missed, so this waits for it."""
    inline.make_ready()
    due = FutureTask.objects.filter(execution_time__lte=Now()).order_by("execution_time")
    with db_errors.suppress_transient(), db.transaction():
        due.select_for_update().first()
    return with_ready_tasks()


def _stay_for_rescue() -> None:
    """Upkeep takes over from the dead only after a lock timeout on duty, which few ticks would last."""
    deadline = time.monotonic() + LONGEST_STAY * conf.LOCK_TIMEOUT.value
    while rescue.claimed_by_silent_workers().exists() and time.monotonic() < deadline:
        time.sleep(LOOK_SECONDS)
