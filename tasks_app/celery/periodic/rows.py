"""Reading the table of rows."""

from contextlib import suppress
from types import SimpleNamespace

from django.db import DatabaseError
from django.db.models import QuerySet
from django_celery_beat.models import PeriodicTask

from tasks_app.celery.routes import belfry_queue
from tasks_app.celery.tasks import is_celery_task
from tasks_app.engine import db

_SCHEDULES = ("interval", "crontab", "solar", "clocked")


class Row(SimpleNamespace):
    """The fields of a `PeriodicTask`, at a fraction of the cost of an instance."""


def read(wanted: QuerySet[PeriodicTask]) -> list[Row]:
    """Return rows with their schedules, each of which is read once however many rows share it."""
    fields = [field.attname for field in PeriodicTask._meta.concrete_fields if field.name != "description"]
    rows = [Row(**values) for values in wanted.values("pk", *fields)]
    for kind in _SCHEDULES:
        ids = [getattr(row, f"{kind}_id") for row in rows]
        model = PeriodicTask._meta.get_field(kind).related_model
        schedules = model.objects.in_bulk(set(filter(None, ids)))
        for row, schedule_id in zip(rows, ids, strict=True):
            setattr(row, kind, schedules.get(schedule_id))
    return rows


def celery_queues() -> set[str]:
    """Return the queues that rows name for Celery's tasks. A worker must start even without a database."""
    named: set[tuple[str, str]] = set()
    with suppress(DatabaseError):
        named = set(PeriodicTask.objects.filter(queue__gt="").values_list("task", "queue").distinct())
    db.disconnect()  # The worker is about to fork.
    return {belfry_queue(queue) for task, queue in named if is_celery_task(task)}
