"""Keeping the starts of one type's tasks apart, over all workers. A task that is early waits in line."""

import time
from datetime import timedelta

from tasks_app.engine import db
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.outcomes import NextAttempt, Outcome
from tasks_app.models import Pace, RunStatus

LONGEST_NAP = timedelta(seconds=0.25)


def hold_back(task: ClaimedTask, interval: timedelta) -> Outcome | None:
    """Return None once the task may start. Being put off costs it no attempt, and leaves no record."""
    wait, has_turn = db.persistently(lambda: _take_turn(task.type, interval))
    if not has_turn:
        return Outcome(
            task, RunStatus.POSTPONED, next_attempt=NextAttempt(wait.total_seconds(), on_record=False)
        )
    time.sleep(wait.total_seconds())
    return None


def _take_turn(task_type: str, interval: timedelta) -> tuple[timedelta, bool]:
    """Return how long a task has to wait, and whether it may then start without asking again."""
    with db.transaction():
        pace, _ = Pace.objects.select_for_update().get_or_create(type=task_type)
        now = db.now()
        wait = max(pace.next_start - now, timedelta(0))
        if has_turn := wait <= min(interval / 2, LONGEST_NAP):
            pace.next_start = now + wait + interval
        elif wait > interval / 2:  # With less to wait, the task before it was late, and it keeps its place.
            pace.end_of_line = max(pace.end_of_line + interval, pace.next_start)
            wait = pace.end_of_line - now
        pace.save()
    return wait, has_turn
