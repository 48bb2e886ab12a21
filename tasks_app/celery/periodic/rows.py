"""The table of django-celery-beat's rows. That app is optional, so its models are reached through here."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from django.apps import apps
from django.db import DatabaseError
from django.db.models import QuerySet

from tasks_app.celery.routes import app, belfry_queue
from tasks_app.celery.tasks import is_celery_task
from tasks_app.engine.database import db
from tasks_app.models.periodic import PERIODIC

APP = "django_celery_beat"
_SCHEDULES = ("interval", "crontab", "solar", "clocked")


class Row(SimpleNamespace):
    """The fields of a `PeriodicTask`, at a fraction of the cost of an instance."""

    owner_kind = PERIODIC  # Of its tasks.


def are_installed() -> bool:
    return apps.is_installed(APP)


def model() -> Any:
    return apps.get_model(APP, "PeriodicTask")


def named(name: str) -> QuerySet[Any]:
    found: QuerySet[Any] = model().objects.filter(name=name)
    return found


def read(wanted: QuerySet[Any]) -> list[Row]:
    """Return rows with their schedules, each of which is read once however many rows share it."""
    fields = [field.attname for field in wanted.model._meta.concrete_fields if field.name != "description"]
    rows = [Row(**values) for values in wanted.values("pk", *fields)]
    for kind in _SCHEDULES:
        ids = [getattr(row, f"{kind}_id") for row in rows]
        schedules = model()._meta.get_field(kind).related_model.objects.in_bulk(set(filter(None, ids)))
        for row, schedule_id in zip(rows, ids, strict=True):
            setattr(row, kind, schedules.get(schedule_id))
    return rows


def celery_queues() -> set[str]:
    """Return the queues that schedules name for Celery's tasks. A worker must start without a database."""
    named = {
        (entry.get("task", ""), queue)
        for entry in app.conf.beat_schedule.values()
        if (queue := (entry.get("options") or {}).get("queue")) and isinstance(queue, str)
    }
    if are_installed():
        with suppress(DatabaseError):
            named |= set(model().objects.filter(queue__gt="").values_list("task", "queue").distinct())
    db.disconnect()  # The worker is about to fork.
    return {belfry_queue(queue) for task, queue in named if is_celery_task(task)}
