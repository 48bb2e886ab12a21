"""Moving the due bookmarks of rows. The row decides what is due; its bookmark only says when to look."""

from datetime import timedelta

from tasks_app import notifications
from tasks_app.celery.periodic import calls, rows, timing
from tasks_app.celery.periodic.rows import Row, read
from tasks_app.engine import recurrence
from tasks_app.engine.database import bulk, db
from tasks_app.engine.recurrence import Bookmark, Move, Tick
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models.periodic import PERIODIC

LOOK_AGAIN = timedelta(seconds=1)


@recurrence.source(PERIODIC)
def _fire(bookmarks: list[Bookmark], tick: Tick) -> list[Move]:
    if not rows.are_installed():  # A beat that has django-celery-beat takes them up again.
        return [Move(bookmark, bookmark.last_execution_time, None) for bookmark in bookmarks]
    wanted = rows.model().objects.filter(id__in=db.id_list([bookmark.owner_id for bookmark in bookmarks]))
    # Somebody's open transaction may hold a row, and beat must not wait for it.
    free = {row.pk: row for row in read(wanted.select_for_update(skip_locked=True))}
    missing = [bookmark.owner_id for bookmark in bookmarks if bookmark.owner_id not in free]
    held = set(rows.model().objects.filter(id__in=missing).values_list("id", flat=True))
    before = [_progress(row) for row in free.values()]
    caller = calls.Caller(tick.now)
    moves = []
    for bookmark in bookmarks:
        if row := free.get(bookmark.owner_id):
            moves.append(_move(row, bookmark, tick, caller))
        else:
            again = tick.now + LOOK_AGAIN if bookmark.owner_id in held else None
            moves.append(Move(bookmark, bookmark.last_execution_time, again))
    after = map(_progress, free.values())
    bulk.update_rows(rows.model(), [new for old, new in zip(before, after, strict=True) if new != old])
    return moves


def _progress(row: Row) -> dict[str, object]:
    return {name: getattr(row, name) for name in ("id", "enabled", "last_run_at", "total_run_count")}


def _move(row: Row, bookmark: Bookmark, tick: Tick, caller: calls.Caller) -> Move:
    """Decide for one row, and note on it what django-celery-beat would."""
    passed = timing.passed(row, bookmark.last_execution_time, bookmark.note)
    if row.enabled and timing.is_spent(row):
        row.enabled, row.total_run_count = False, 0
    if not row.enabled or (row.expires and row.expires <= tick.now):
        row.enabled = False
        return Move(bookmark, passed, None)
    try:
        slot = timing.next_slot(row, passed)
    except Exception as error:
        return Move(bookmark, passed, None, [calls.failure_for(row, error)])

    tasks = []
    if slot and tick.suspended_until and slot <= tick.suspended_until and not (row.one_off or row.clocked_id):
        passed = tick.suspended_until
    elif slot and slot <= tick.now and timing.is_too_late(row, tick.now):
        passed = tick.now
    elif slot and slot <= tick.now:
        if tick.suspended_until == tick.now:  # It has no later slot, so it waits for the resumption.
            return Move(bookmark, passed, tick.now + LOOK_AGAIN)
        tasks = _tasks(row, caller)
        row.last_run_at = passed = tick.now
        row.enabled, row.total_run_count = (False, 0) if row.one_off else (True, row.total_run_count + 1)
    return Move(bookmark, passed, timing.next_look(row, passed), tasks, timing.note(row, bookmark.note))


def _tasks(row: Row, caller: calls.Caller) -> list[NewTask]:
    try:
        return caller.tasks_for(row)
    except Exception as error:  # Besides the row's own fields, the project's routers and tasks have a say.
        return [calls.failure_for(row, error)]


@owners.handler(PERIODIC)
def _ended(endings: list[Outcome]) -> None:
    """Nothing follows a row's task. It has an owner so that its history and its alerts are the row's."""


@notifications.describer(PERIODIC)
def _subjects(endings: list[Outcome]) -> dict[int, notifications.Subject]:
    if not rows.are_installed():
        return {}
    found = rows.model().objects.filter(id__in=db.id_list([ending.task.owner_id or 0 for ending in endings]))
    subjects = {
        row_id: notifications.Subject(row_id, name) for row_id, name in found.values_list("id", "name")
    }
    return {e.task.id: subjects[e.task.owner_id] for e in endings if e.task.owner_id in subjects}
