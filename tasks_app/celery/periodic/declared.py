"""CELERY_BEAT_SCHEDULE, stored as rows as django-celery-beat stores it. But a row stops with its entry."""

import logging
import math
from collections.abc import Collection
from typing import Any

from celery.schedules import crontab
from django.db import transaction
from django.db.models import Q
from django_celery_beat.models import PeriodicTask

from tasks_app.celery.periodic import bookmarks
from tasks_app.celery.routes import app
from tasks_app.engine import db
from tasks_app.jobs import service
from tasks_app.models import DeclaredRow

LOCK = "the beat schedule"

logger = logging.getLogger("belfry")


@service.declarer
def store_beat_schedule() -> None:
    app.finalize(auto=True)  # Its signal is where projects call `add_periodic_task`.
    entries = {**_built_in(), **app.conf.beat_schedule}
    _follow_entries(entries.keys())
    for name, entry in entries.items():
        try:
            _store(name, entry)
        except db.OUTAGES:
            raise
        except Exception:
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


def _built_in() -> dict[str, dict[str, Any]]:
    if not (app.conf.result_backend and app.conf.result_expires):
        return {}
    name = "celery.backend_cleanup"
    return {name: {"task": name, "schedule": crontab("0", "4"), "options": {"expire_seconds": 12 * 3600}}}


def _store(name: str, entry: dict[str, Any]) -> None:
    from django_celery_beat.schedulers import ModelEntry

    options = dict(entry.get("options") or {})
    # Celery's own scheduler spells it this way, and django-celery-beat would drop it.
    if isinstance(expires := options.get("expires"), int | float):
        options.setdefault("expire_seconds", math.ceil(expires))
    with db.transaction():
        db.lock_named(LOCK)
        before = _stored(name)
        ModelEntry.from_entry(name, app=app, **{**entry, "options": options})
        # A row that has never run counts from its last change, which a restart of beat must not be.
        transaction.set_rollback(_stored(name) == before)


def _stored(name: str) -> list[dict[str, Any]]:
    return [{**row, "date_changed": None} for row in PeriodicTask.objects.filter(name=name).values()]
