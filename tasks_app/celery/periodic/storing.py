"""Entries of the beat schedule as rows, the way django-celery-beat stores them."""

import logging
from datetime import timedelta
from typing import Any

from celery.schedules import crontab
from django.db import transaction
from django.db.models import QuerySet

from tasks_app.celery.periodic import entries, lazy, rows
from tasks_app.celery.periodic.lazy import Entry
from tasks_app.celery.periodic.timing import crontab_words
from tasks_app.celery.routes import app
from tasks_app.models import DeclaredRow

logger = logging.getLogger("belfry")


def switch(declared: QuerySet[DeclaredRow], *, on: bool) -> list[str]:
    """Enable or disable the rows of these names. Return the names of those that it changed."""
    changed = list(rows.model().objects.filter(name__in=declared.values("name"), enabled=not on))
    for row in changed:
        if not on:
            logger.warning("Switching off %r, which the beat schedule no longer has.", row.name)
        row.enabled = on
        row.save()
    return [row.name for row in changed]


def store(name: str, entry: Entry) -> None:
    from django_celery_beat.models import IntervalSchedule
    from django_celery_beat.schedulers import ModelEntry

    with transaction.atomic():
        before = _stored(name)
        fields = {
            **entry,
            **lazy.storable(entry),
            "schedule": _storable(entries.schedule_of(entry)),
            "options": entries.options_of(entry),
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


def _storable(schedule: Any) -> Any:
    """Return the schedule in a form that django-celery-beat stores without changing its meaning."""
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
    return [{**row, "date_changed": None} for row in rows.named(name).values()]
