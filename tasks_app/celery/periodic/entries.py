"""Entries of the beat schedule that no row holds: each has a bookmark, and its code says the rest.

That is every entry where django-celery-beat is not installed, and anywhere one whose schedule class decides
for itself when it is due.
"""

import math
from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any

from celery import beat, schedules
from django.db import transaction
from django.db.models import F, QuerySet
from django.db.models.functions import Now
from django.utils import timezone
from kombu.utils.json import dumps

from tasks_app import notifications
from tasks_app.celery import backend
from tasks_app.celery.periodic import calls, lazy, rows, timing
from tasks_app.celery.periodic.lazy import Entry
from tasks_app.celery.periodic.rows import Row
from tasks_app.celery.routes import app
from tasks_app.core.options import MAX_LABEL_LENGTH
from tasks_app.engine import recurrence
from tasks_app.engine.database import db
from tasks_app.engine.recurrence import PAUSE_AFTER_ERROR, Bookmark, Move, Tick
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import RecurrentTask
from tasks_app.models.periodic import ENTRY
from tasks_app.schedules import InvalidSchedule

TYPE = "beat schedule"
# A class that asks to be asked again at once must not keep beat from the other schedules.
LEAST_WAIT_SECONDS = 0.05
LOOK_WHILE_DISABLED = timedelta(seconds=5)


def declared() -> dict[str, Entry]:
    return {**built_in(), **app.conf.beat_schedule}


def built_in() -> dict[str, Entry]:
    if app.conf.result_backend in (None, "", backend.NAME) or not app.conf.result_expires:
        return {}
    name = "celery.backend_cleanup"
    options = {"expire_seconds": 12 * 3600}
    return {name: {"task": name, "schedule": schedules.crontab("0", "4"), "options": options}}


def id_of(name: str) -> int:
    """The same in every process and release, and small enough for a JSON reader's floats."""
    return db.digest(ENTRY, name) % 2**53


def by_id() -> dict[int, tuple[str, Entry]]:
    return {id_of(name): (name, entry) for name, entry in declared().items()}


def bookmarks(names: Collection[str] | None = None) -> QuerySet[RecurrentTask]:
    found = RecurrentTask.objects.filter(owner_kind=ENTRY)
    return found if names is None else found.filter(owner_id__in=db.id_list([*map(id_of, names)]))


def schedule_of(entry: Entry) -> Any:
    given: Any = entry.get("schedule")
    if not (isinstance(given, int | float | timedelta) or hasattr(given, "is_due")):
        raise InvalidSchedule(f"{given!r} is no schedule. Give seconds, a timedelta or a crontab.")
    return schedules.maybe_schedule(given, entry.get("relative", False), app=app)


def options_of(entry: Entry) -> dict[str, Any]:
    options = dict(entry.get("options") or {})
    # Celery's own scheduler spells it this way, and django-celery-beat would drop it.
    if isinstance(expires := options.get("expires"), int | float):
        options.setdefault("expire_seconds", math.ceil(expires))
    return options


def mark(name: str, last_run: datetime | None, since: datetime) -> None:
    """Give an entry its bookmark, which is due so that firing places it. Its note says since when it is."""
    RecurrentTask.objects.create(
        type=TYPE,
        name=name if len(name) <= MAX_LABEL_LENGTH else f"{name[:170]} (#{id_of(name)})",
        owner_kind=ENTRY,
        owner_id=id_of(name),
        last_execution_time=last_run,
        next_execution_time=Now(),
        note=since.isoformat(),
    )


def counts_from(last_run: datetime | None, note: str | None) -> datetime:
    """A bookmark that has forgotten both was left to another beat, and starts afresh."""
    return last_run or (datetime.fromisoformat(note) if note else timezone.now())


def review() -> None:
    """Make the bookmarks due that do not fit this code, since a beat with other code may have moved them."""
    if not (known := by_id()):
        return
    fields = "owner_id", "last_execution_time", "note", "next_execution_time"
    wrong = [
        entry_id
        for entry_id, last_run, note, next_look in bookmarks().values_list(*fields)
        if entry_id in known and not _is_right(known[entry_id][1], counts_from(last_run, note), next_look)
    ]
    if wrong:
        bookmarks().filter(owner_id__in=db.id_list([*filter(None, wrong)])).update(next_execution_time=Now())


def _is_right(entry: Entry, passed: datetime, next_look: datetime | None) -> bool:
    try:
        if after := timing.successor_of(schedule_of(entry)):
            return after(passed) == next_look
    except Exception:  # Firing reports a broken schedule once, and then leaves the bookmark without a time.
        return next_look is None
    latest = timezone.now() + max(timedelta(seconds=_longest_wait()), PAUSE_AFTER_ERROR) * 2
    return next_look is not None and next_look <= latest


@recurrence.source(ENTRY)
def _fire(due: list[Bookmark], tick: Tick) -> list[Move]:
    known, caller = by_id(), calls.Caller(tick.now)
    return [
        _move(*known[each.owner_id], each, tick, caller)
        if each.owner_id in known
        # This beat is older or newer than the entry. One that knows it will `review` it within seconds.
        else Move(each, each.last_execution_time, None)
        for each in due
    ]


def _move(name: str, entry: Entry, bookmark: Bookmark, tick: Tick, caller: calls.Caller) -> Move:
    if not (bookmark.last_execution_time or bookmark.note):
        return Move(bookmark, None, tick.now, note=tick.now.isoformat())
    last_run, passed = bookmark.last_execution_time, counts_from(bookmark.last_execution_time, bookmark.note)
    row = Row(pk=bookmark.owner_id, name=name, owner_kind=ENTRY)
    try:
        after = timing.successor_of(schedule := schedule_of(entry))
        slot = after and after(passed)
    except Exception as error:
        return Move(bookmark, last_run, None, [calls.failure_for(row, error)])

    if after is None:
        if rows.are_installed() and rows.named(name).filter(enabled=False).exists():
            return Move(bookmark, last_run, tick.now + LOOK_WHILE_DISABLED)
        try:
            is_due, next_look = _ask(schedule, passed, tick.now)
        except Exception as error:
            return Move(bookmark, last_run, tick.now + PAUSE_AFTER_ERROR, [calls.failure_for(row, error)])
        if not is_due:
            return Move(bookmark, last_run, next_look)
        # The class reads this machine's clock. If that is ahead of the database's, a run that was noted
        # by the database's would seem to lie before its slot, and the slot would fire again.
        last_run, is_skipped = max(tick.now, timezone.now()), tick.suspended_until == tick.now
    elif slot and tick.suspended_until and slot <= tick.suspended_until:
        return Move(bookmark, tick.suspended_until, after(tick.suspended_until))
    elif slot and slot <= tick.now:
        last_run, next_look = tick.now, after(tick.now)  # type: ignore[assignment]
        is_skipped = isinstance(schedule, schedules.crontab) and timing.is_past_deadline(after, tick.now)
    else:
        return Move(bookmark, last_run, slot)

    if is_skipped:
        return Move(bookmark, last_run, next_look)
    _note_on_row(name, last_run)
    try:
        vars(row).update(_call_fields(entry))
        return Move(bookmark, last_run, next_look, caller.tasks_for(row))
    except Exception as error:  # Besides the entry's own fields, the project's routers and tasks have a say.
        return Move(bookmark, last_run, next_look, [calls.failure_for(row, error)])


def _ask(schedule: Any, last_run: datetime, now: datetime) -> tuple[bool, datetime]:
    """Return whether the schedule is due, and when to ask again. Other beats wait for the same time."""
    with transaction.atomic():  # A query that fails must not break the firing of the other entries.
        is_due, seconds = schedule.is_due(last_run.astimezone(app.timezone))
    wait = min(_longest_wait() if seconds is None else seconds, _longest_wait())
    return bool(is_due), now + timedelta(seconds=max(wait, LEAST_WAIT_SECONDS))


def _longest_wait() -> float:
    """Celery's own beat sleeps no longer, whatever a class answers."""
    seconds: Any = app.conf.beat_max_loop_interval or beat.Scheduler.max_interval
    return float(seconds)


def _note_on_row(name: str, last_run: datetime) -> None:
    """An earlier scheduler may have left a row of this name, from which it would count if it came back."""
    if rows.are_installed():
        free = rows.named(name).select_for_update(skip_locked=True).values_list("id", flat=True)
        ran = rows.model().objects.filter(id__in=[*free])
        ran.update(last_run_at=last_run, total_run_count=F("total_run_count") + 1)


def _call_fields(entry: Entry) -> dict[str, object]:
    """What a row of this entry would say about its call."""
    options = options_of(entry)
    as_json = {**lazy.storable(entry), "headers": options.get("headers") or {}}
    return {
        **{name: options.get(name) for name in calls.IN_THE_ROW},
        **{name: dumps(value) for name, value in as_json.items()},
        "task": entry["task"],
        "expires": None,
    }


@owners.handler(ENTRY)
def _ended(endings: list[Outcome]) -> None:
    """Nothing follows an entry's task. It has an owner so that its alerts are the entry's."""


@notifications.describer(ENTRY)
def _subjects(endings: list[Outcome]) -> dict[int, notifications.Subject]:
    found = bookmarks().filter(owner_id__in=db.id_list([ending.task.owner_id or 0 for ending in endings]))
    names = dict(found.values_list("owner_id", "name"))
    return {
        task.id: notifications.Subject(task.owner_id or 0, names.get(task.owner_id, task.type))
        for task in (ending.task for ending in endings)
    }
