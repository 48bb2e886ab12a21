"""CELERY_BEAT_SCHEDULE, stored as rows just as django-celery-beat's own scheduler stores it."""

import logging
import math
from typing import Any

from celery.schedules import crontab
from django.db import transaction
from django_celery_beat.models import PeriodicTask

from tasks_app.celery_routes import app
from tasks_app.engine import db, limits
from tasks_app.jobs import service
from tasks_app.periodic import bookmarks

logger = logging.getLogger("belfry")


@service.declarer
def store_beat_schedule() -> None:
    app.finalize(auto=True)  # Its signal is where projects call `add_periodic_task`.
    for name, entry in {**_built_in(), **app.conf.beat_schedule}.items():
        try:
            _store(name, entry)
        except db.OUTAGES:
            raise
        except Exception:
            logger.exception("Cannot store %r of the beat schedule.", name)
    bookmarks.review_all()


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
        limits.lock_named("the beat schedule")
        before = _stored(name)
        ModelEntry.from_entry(name, app=app, **{**entry, "options": options})
        # A row that has never run counts from its last change, which a restart of beat must not be.
        transaction.set_rollback(_stored(name) == before)


def _stored(name: str) -> list[dict[str, Any]]:
    return [{**row, "date_changed": None} for row in PeriodicTask.objects.filter(name=name).values()]
