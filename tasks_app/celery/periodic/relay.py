"""A worker whose pool cannot run Belfry's tasks gets the slots of its queues through the broker."""

import logging
import threading
from collections.abc import Collection
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from django.db.models import Q
from kombu.exceptions import OperationalError as BrokerDown

from tasks_app.celery.periodic import calls
from tasks_app.celery.periodic.timing import KIND
from tasks_app.celery.routes import belfry_priority, celery_queue
from tasks_app.celery.tasks import MESSAGE, CeleryTaskType, tagged
from tasks_app.core import codec, registry
from tasks_app.engine import claimed, db, outcomes
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.queues import is_served, with_ready_tasks
from tasks_app.engine.settle import settle_surely
from tasks_app.models import RunStatus, WorkerTask

LOOK_SECONDS = 1.0
BATCH_ROWS = 100

logger = logging.getLogger("belfry")


def keep_relaying(worker: str, queues: Collection[str], stopping: threading.Event) -> None:
    while not stopping.wait(LOOK_SECONDS):
        try:
            while relay(worker, queues) and not stopping.is_set():
                pass
        except Exception as error:
            logger.warning("Cannot hand periodic tasks to the broker: %s", error)
            db.disconnect()


def relay(worker: str, queues: Collection[str]) -> bool:
    """Publish some slots that no other worker would run, and return whether there were any."""
    unserved = [queue for queue in with_ready_tasks() if not is_served(queue)]
    waiting = WorkerTask.objects.filter(queue__in=unserved, owner_kind=KIND, lock_token=None, parked=False)
    types = waiting.order_by().values_list("type", flat=True).distinct()
    adopted = [name for name in types if isinstance(registry.lookup(name), CeleryTaskType)]
    ours = waiting.filter(Q(type__in=adopted, queue__in=queues) | Q(type=calls.publish.type))
    due = dict(ours.order_by("-priority", "id").values_list("id", "due_time")[:BATCH_ROWS])
    for task_id, due_time in due.items():
        # One lock at a time, committed first, so that a crash repeats nothing and costs one slot at most.
        token = claimed.new_token()
        for task in claimed.lock([task_id], token, key=0, worker=worker):
            try:
                settle_surely([_hand_over(task, db.to_datetime(due_time))])
            except BrokerDown:
                db.persistently(partial(claimed.unlock, [task_id], token))
                raise
    return bool(due)


def _hand_over(task: ClaimedTask, due_time: datetime) -> outcomes.Outcome:
    expires = due_time + timedelta(seconds=task.options.expires) if task.options.expires else None
    if expires and expires < db.now():
        return outcomes.expired(task)
    try:
        message_id = calls.publish(**_message(task, expires))
    except BrokerDown:
        raise
    except Exception as error:
        return outcomes.given_up(task, error)
    task.output = "Handed to the broker, since only workers with a thread or greenlet pool serve its queue."
    return outcomes.Outcome(task, RunStatus.SUCCEEDED, codec.encode(message_id))


def _message(task: ClaimedTask, expires: datetime | None) -> dict[str, Any]:
    data: dict[str, Any] = codec.decode(task.data)
    if task.type == calls.publish.type:
        return data
    call, options = data.pop(MESSAGE), task.options
    routing = {"queue": celery_queue(options.queue), "priority": belfry_priority(options.priority) or None}
    sending = tagged({**routing, "expires": expires, "headers": call["headers"]})
    return {"task": task.type, "args": call["args"], "kwargs": data, "options": sending}
