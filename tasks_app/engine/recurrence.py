"""Turning the slots of schedules into tasks: lock due bookmarks, advance them and enqueue, all at once.

Any number of processes may do so at once. What a bookmark's schedule means is up to its owner's `source`.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from itertools import islice, starmap
from typing import NamedTuple

from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from tasks_app.core import features
from tasks_app.core.halving import Halving
from tasks_app.engine.database import bulk, db, db_errors
from tasks_app.engine.database.dialects import BOOKMARKS
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.models import RecurrentTask, Suspension

FIRE_ROWS = 2500
PAUSE_AFTER_ERROR = timedelta(minutes=1)

logger = logging.getLogger("belfry")


class Bookmark(NamedTuple):
    id: int
    owner_kind: str
    owner_id: int
    last_execution_time: datetime | None
    next_execution_time: datetime
    last_worker_task_id: int | None
    note: str | None = None


class Move(NamedTuple):
    """Where a bookmark goes, and the tasks for the slots that it passes."""

    bookmark: Bookmark
    last_execution_time: datetime | None
    next_execution_time: datetime | None
    tasks: Sequence[NewTask] = ()
    note: str | None = None


class Tick(NamedTuple):
    now: datetime
    # No slot up to this moment may run, because the scheduler is or was suspended.
    suspended_until: datetime | None
    exempt_jobs: frozenset[int] = frozenset()


# A source may leave a bookmark out of its answer. That one stays due.
Source = Callable[[list[Bookmark], Tick], list[Move]]
FaultHandler = Callable[[Bookmark, Exception, Tick], Move]
_sources: dict[str, Source] = {}
_fault_handlers: dict[str, FaultHandler | None] = {}


def source(owner_kind: str, on_fault: FaultHandler | None = None) -> Callable[[Source], Source]:
    """Register what moves the due bookmarks with an owner of this kind. It runs while they are locked.

    If it raises, `on_fault` moves the bookmark at fault. Failing that, the bookmark is put off for a while.
    """

    def register(function: Source) -> Source:
        _sources[owner_kind], _fault_handlers[owner_kind] = function, on_fault
        return function

    return register


def seconds_until_due() -> float | None:
    """One look at the head of an index, which is all that an idle beat costs."""
    times = f"SELECT next_execution_time FROM {BOOKMARKS} WHERE next_execution_time IS NOT NULL"
    [(now, due)] = db.probe(f"SELECT {db.dialect().now}, ({times} ORDER BY 1 LIMIT 1)")
    return None if due is None else (db.to_datetime(due) - db.to_datetime(now)).total_seconds()


def fire_due(among: QuerySet[RecurrentTask] | None = None, now: datetime | None = None) -> list[Move]:
    """Move up to `FIRE_ROWS` due bookmarks that nobody else is moving, the earliest first."""
    with db.transaction(on_indexes=True):
        now = now or db.now()
        due = (RecurrentTask.objects.all() if among is None else among).filter(next_execution_time__lte=now)
        owned = defaultdict(list)
        for bookmark in locked(due.order_by("next_execution_time"), skip_locked=True):
            owned[bookmark.owner_kind].append(bookmark)
        if not owned:
            return []
        tick = _tick(now)
        return [move for bookmarks in owned.values() for move in _fire(bookmarks, tick)]


def fire_all_due(among: QuerySet[RecurrentTask] | None = None) -> int:
    """Fire what is due at this moment, for a caller that is no beat. Return how many tasks that made."""
    due = (RecurrentTask.objects.all() if among is None else among).filter(next_execution_time__lte=db.now())
    count = 0
    while moves := fire_due(due):
        count += sum(len(move.tasks) for move in moves)
    return count


def locked(bookmarks: QuerySet[RecurrentTask], *, skip_locked: bool = False) -> list[Bookmark]:
    rows = bookmarks.select_for_update(skip_locked=skip_locked).values_list(*Bookmark._fields)
    return list(starmap(Bookmark, rows[:FIRE_ROWS]))


def advance(moves: Sequence[Move], now: datetime) -> None:
    """Enqueue the tasks and move the bookmarks, which the caller's transaction has `locked`."""
    ids = iter(enqueue_all([task for move in moves for task in move.tasks]))
    rows = [
        {
            "id": move.bookmark.id,
            "last_execution_time": move.last_execution_time,
            "next_execution_time": move.next_execution_time,
            "last_worker_task_id": max(
                islice(ids, len(move.tasks)), default=move.bookmark.last_worker_task_id
            ),
            "note": move.note or move.bookmark.note,
            "change_time": now,
        }
        for move in moves
    ]
    bulk.update_rows(RecurrentTask, rows)


def _fire(bookmarks: list[Bookmark], tick: Tick) -> list[Move]:
    """Fire bookmarks of one kind. One that fails is singled out, so that it stops no other."""
    features.load()
    made: list[Move] = []
    parts = Halving(bookmarks)
    for part in parts:
        try:
            with transaction.atomic():
                moves = _sources[part[0].owner_kind](part, tick)
                advance(moves, tick.now)
        except Exception as error:
            if db_errors.is_transient(error):
                raise
            if parts.split(part):
                continue
            [bookmark] = part
            logger.exception("Cannot fire the %s %s.", bookmark.owner_kind, bookmark.owner_id)
            moves = [_after_fault(bookmark, error, tick)]
            advance(moves, tick.now)
        made += moves
    return made


def _after_fault(bookmark: Bookmark, error: Exception, tick: Tick) -> Move:
    if on_fault := _fault_handlers.get(bookmark.owner_kind):
        try:
            with transaction.atomic():
                return on_fault(bookmark, error, tick)
        except Exception as fault:
            if db_errors.is_transient(fault):
                raise
            logger.exception("Cannot put that on record.")
    return Move(bookmark, bookmark.last_execution_time, tick.now + PAUSE_AFTER_ERROR)


def suspension() -> Suspension | None:
    """Return the suspension that is in force, if there is one."""
    return Suspension.objects.filter(ended_at=None).first()


def suspend(by: str = "", exempt_jobs: Sequence[int] = ()) -> bool:
    """Let no schedule fire until `resume`. Tasks and runs by hand go on. Return False if none can now."""
    with db.transaction():
        if suspension():
            return False
        Suspension.objects.exclude(ended_at=None).delete()
        Suspension.objects.create(by=by, exempt_jobs=sorted(exempt_jobs))
        return True


def resume() -> bool:
    """Let schedules fire from their next slots on. Return False if they were not suspended."""
    return bool(Suspension.objects.filter(ended_at=None).update(ended_at=Now()))


def _tick(now: datetime) -> Tick:
    if (last := Suspension.objects.order_by("id").last()) is None:
        return Tick(now, None)
    return Tick(now, last.ended_at or now, frozenset(last.exempt_jobs or ()))
