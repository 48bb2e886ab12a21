"""Keeping the starts of one type's tasks apart, over all workers. A task that is early waits in line."""

from datetime import datetime, timedelta

from tasks_app.engine import db
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.outcomes import Outcome, Sequel
from tasks_app.models import Pace, RunStatus


def hold_back(task: ClaimedTask, interval: timedelta) -> Outcome | None:
    """Return None if the task may start now. Being put off costs it no attempt, and leaves no record."""
    if come_back := db.persistently(lambda: _take_turn(task.type, interval)):
        return Outcome(task, RunStatus.POSTPONED, sequel=Sequel(come_back, {}, on_record=False))
    return None


def _take_turn(task_type: str, interval: timedelta) -> datetime | None:
    with db.transaction():
        pace, _ = Pace.objects.select_for_update().get_or_create(type=task_type)
        now = db.now()
        if pace.next_start <= now:
            pace.next_start, come_back = now + interval, None
        elif pace.next_start - now < interval / 2:
            come_back = pace.next_start  # The task before it was late, which is no reason to lose its place.
        else:
            pace.end_of_line = come_back = max(pace.end_of_line + interval, pace.next_start)
        pace.save()
    return come_back
