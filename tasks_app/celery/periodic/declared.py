"""CELERY_BEAT_SCHEDULE, stored as rows as django-celery-beat stores it. But a row stops with its entry."""

import logging
import math
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import Any

from celery import schedules
from celery.schedules import crontab
from django.db import transaction
from django.db.models import Q
from django_celery_beat.models import IntervalSchedule, PeriodicTask

from tasks_app.celery import backend
from tasks_app.celery.periodic import bookmarks, lazy
from tasks_app.celery.periodic.lazy import Entry
from tasks_app.celery.periodic.timing import crontab_words
from tasks_app.celery.routes import app
from tasks_app.engine import db, db_errors
from tasks_app.jobs import service
from tasks_app.models import DeclaredRow
from tasks_app.schedules import InvalidSchedule

LOCK = "the beat schedule"
_LIBRARIES = ("celery.", "django_celery_beat.")

logger = logging.getLogger("belfry")


@service.declarer
def store_beat_schedule() -> None:
    app.finalize(auto=True)  # Its signal is where projects call `add_periodic_task`.
    store_entries(_built_in())


def store_entries(built_in: Mapping[str, Entry] = {}) -> None:
    entries = {**built_in, **app.conf.beat_schedule}
    _follow_entries(entries.keys())
    for name, entry in entries.items():
        try:
            _store(name, entry)
        except InvalidSchedule as refusal:
            logger.error("%r of the beat schedule will not run. %s", name, refusal)
            PeriodicTask.objects.filter(name=name).update(enabled=False)
        except Exception as error:
            if db_errors.is_transient(error):
                raise
            logger.exception("Cannot store %r of the beat schedule.", name)
    bookmarks.review_all()


def _follow_entries(names: Collection[str]) -> None:
    """Switch off the rows whose entries have gone, and on again those whose entries are back."""
    with db.transaction():
        db.lock_named(LOCK)
        # A process that has not loaded the project's Celery app knows none of its entries.
        ours = DeclaredRow.objects.filter(app=str(app.main))
        back = ours.filter(name__in=names, was_switched_off=True)
        for row in PeriodicTask.objects.filter(name__in=back.values("name")):
            row.enabled = True
            row.save()
        gone = ours.exclude(name__in=names).filter(was_switched_off=False)
        switched_off = []
        for row in PeriodicTask.objects.filter(name__in=gone.values("name"), enabled=True):
            logger.warning("Switching off %r, which the beat schedule no longer has.", row.name)
            row.enabled = False
            row.save()
            switched_off.append(row.name)
        ours.filter(name__in=switched_off).update(was_switched_off=True)
        DeclaredRow.objects.filter(Q(name__in=names) | Q(pk__in=gone)).delete()
        DeclaredRow.objects.bulk_create(DeclaredRow(name=name, app=str(app.main)) for name in names)


def _built_in() -> dict[str, Entry]:
    if app.conf.result_backend in (None, "", backend.NAME) or not app.conf.result_expires:
        return {}
    name = "celery.backend_cleanup"
    return {name: {"task": name, "schedule": crontab("0", "4"), "options": {"expire_seconds": 12 * 3600}}}


def _store(name: str, entry: Entry) -> None:
    from django_celery_beat.schedulers import ModelEntry

    options = dict(entry.get("options") or {})
    # Celery's own scheduler spells it this way, and django-celery-beat would drop it.
    if isinstance(expires := options.get("expires"), int | float):
        options.setdefault("expire_seconds", math.ceil(expires))
    with db.transaction():
        db.lock_named(LOCK)
        before = _stored(name)
        fields = {
            **entry,
            **lazy.storable(entry),
            "schedule": _storable(entry["schedule"]),
            "options": options,
        }
        if before:
            fields.pop("last_run_at", None)  # It says when the first run is, not each start of beat.
        row = ModelEntry.from_entry(name, app=app, **fields).model
        if row.interval and (every := _microseconds(fields["schedule"])):
            intervals = IntervalSchedule.objects.filter(every=every, period="microseconds")
            row.interval = intervals.first() or intervals.create(every=every, period="microseconds")
            row.save()
        # A row that has never run counts from its last change, which a restart of beat must not be.
        transaction.set_rollback(_stored(name) == before)


def check_class(schedule: object) -> None:
    """Raise InvalidSchedule if a row would lose what a subclass of Celery's schedules has changed."""
    usual = next((kind for kind in type(schedule).__mro__ if kind.__module__.startswith(_LIBRARIES)), None)
    for method in ("is_due", "remaining_estimate"):
        if usual and getattr(type(schedule), method, None) is not getattr(usual, method, None):
            raise InvalidSchedule(
                f"Its schedule class {type(schedule).__name__} has its own {method}, "
                "which a row cannot hold. Use a plain interval or crontab, and let the task return early."
            )


def _storable(given: Any) -> Any:
    """Return the schedule in a form that django-celery-beat stores without changing its meaning."""
    check_class(schedule := schedules.maybe_schedule(given, app=app))
    if not isinstance(schedule, crontab):
        return schedule
    # It would store the `str` of a range or a list.
    if all(isinstance(field, str | int) for field in schedule.__reduce__()[1][:5]):
        return schedule
    plain: Any = crontab(**crontab_words(schedule), app=app)
    plain.tz = schedule.tz
    return plain


def _microseconds(schedule: Any) -> int | None:
    """The length of an interval with part of a second, which django-celery-beat would cut off."""
    microseconds: int = schedule.run_every // timedelta(microseconds=1)
    return microseconds if microseconds % 10**6 and microseconds < 2**31 else None


def _stored(name: str) -> list[dict[str, object]]:
    return [{**row, "date_changed": None} for row in PeriodicTask.objects.filter(name=name).values()]
