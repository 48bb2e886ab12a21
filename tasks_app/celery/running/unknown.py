"""Reporting a message that a worker has discarded because it does not know the task's name.

Such a call went to the broker, since another project might have known it. Celery only logs its loss.
"""

import logging
import time
from typing import Any

from celery import signals
from django.db import Error
from kombu.utils.functional import LRUCache

from tasks_app.api.tasks import task
from tasks_app.celery import database
from tasks_app.celery.routes import served_queue
from tasks_app.core import codec
from tasks_app.core.options import DEFAULT_QUEUE
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import Fail
from tasks_app.models import Worker

# The worker's main process writes the report, so a flood of one name must not keep it busy.
SECONDS_BETWEEN_REPORTS = 60.0

logger = logging.getLogger("belfry")

_reported_at: Any = LRUCache(limit=1000)


@task(type="belfry.unknown_call")
def _fail(reason: str) -> None:
    """It fails like any other task, so the loss is on record and somebody is told."""
    raise Fail(reason)


@signals.task_unknown.connect
def _report(name: str, message: Any, **_: Any) -> None:
    name, now = str(name), time.monotonic()
    if (
        not database.in_worker
        or now < _reported_at.get(name, -SECONDS_BETWEEN_REPORTS) + SECONDS_BETWEEN_REPORTS
    ):
        return
    _reported_at[name] = now
    row = (message.headers or {}).get("periodic_task_name")
    sender = f" from the periodic task {row!r}" if row else ""
    reason = f"A worker discarded a call of {name!r}{sender}, because it knows no task of that name."

    def store() -> None:
        options = _fail.options.replace(queue=served_queue(DEFAULT_QUEUE, list(Worker.objects.alive())))
        data = codec.encode({"reason": codec.storable(reason, edge=1000)})
        enqueue_all([NewTask(_fail.type, data, options, has_met_middleware=True)])

    try:
        database.outside_task_transaction(store)
    except Error as error:
        logger.error("Cannot report the discarded call of %r: %s", name, error)
