"""Handing stored calls to the broker, when only workers that cannot claim them serve their queue.

Those are workers without Belfry, as during an upgrade, and workers with the eventlet pool.
"""

import logging
import threading
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from celery import signals

from tasks_app.celery.messages import Message
from tasks_app.celery.routes import app, belfry_queue
from tasks_app.celery.tasks import is_celery_task
from tasks_app.core import codec, registry
from tasks_app.engine import duties
from tasks_app.engine.database import db
from tasks_app.engine.enqueueing import future
from tasks_app.engine.gate import overrides
from tasks_app.engine.queues import with_ready_tasks
from tasks_app.engine.settling.settle import settle_with_retries
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.models import Worker, WorkerTask
from tasks_app.models.tasks import ENCRYPTED, READY

LOOK_SECONDS = 2.0
OWN_LOOK_SECONDS = 0.2
REPLY_SECONDS = 1.0
FAREWELL_SECONDS = 5
ROWS = 500
# In a reply to `inspect active_queues`, this key marks a queue whose stored calls the worker claims.
CLAIMS = "belfry"
WORKER_NAME = "forwarding"

logger = logging.getLogger("belfry")


@duties.every(LOOK_SECONDS)
def forward_to_other_workers() -> None:
    if not (stranded := [queue for queue in _unclaimed_queues() if _calls(queue)]):
        return
    with app.connection_for_write(transport_options={"max_retries": 0}) as connection:
        replies = app.control.inspect(timeout=REPLY_SECONDS, connection=connection).active_queues() or {}
    consumed = [each for queues in replies.values() if isinstance(queues, list) for each in queues]
    theirs = {belfry_queue(each["name"]) for each in consumed}
    ours = {belfry_queue(each["name"]) for each in consumed if each.get(CLAIMS)}
    _forward_all((theirs - ours).intersection(stranded))


def start_for_own_queues(queues: Callable[[], Collection[str]]) -> Callable[[], None]:
    """For a worker that cannot claim, and so fetches its calls through the broker. Return what stops it."""

    def forward() -> None:
        future.move_due()
        _forward_all(set(_unclaimed_queues()).intersection(queues()))

    return _repeat(forward, OWN_LOOK_SECONDS)


@signals.beat_init.connect
def _start_in_beat(**_: Any) -> None:
    """There may be no worker with Belfry at all."""

    def forward() -> None:
        if not Worker.objects.alive().exists():
            future.move_due()
            forward_to_other_workers()

    _repeat(forward, LOOK_SECONDS)


def _repeat(action: Callable[[], None], seconds: float) -> Callable[[], None]:
    stopping = threading.Event()

    def repeat() -> None:
        while not stopping.wait(seconds):
            try:
                action()
            except Exception as error:
                logger.warning("Cannot hand stored calls to the broker: %s", error)
                db.disconnect()
                stopping.wait(LOOK_SECONDS)

    def stop() -> None:
        stopping.set()
        thread.join(FAREWELL_SECONDS)

    thread = threading.Thread(target=repeat, name="forwarding", daemon=True)
    thread.start()
    return stop


def _unclaimed_queues() -> list[str]:
    if not (ready := with_ready_tasks()):
        return []
    workers = list(Worker.objects.alive())
    return [queue for queue in ready if not any(worker.takes_celery_calls(queue) for worker in workers)]


def _calls(queue: str) -> list[int]:
    """The ids of the Celery calls among the next tasks of a queue. Paused and encrypted ones stay here."""
    ready = WorkerTask.objects.filter(READY, queue=queue).exclude(type__in=overrides.paused_types())
    ready = ready.exclude(ENCRYPTED).order_by("-priority", "id")
    return [task_id for task_id, name in ready.values_list("id", "type")[:ROWS] if is_celery_task(name)]


def _forward_all(queues: Collection[str]) -> None:
    for queue in queues:
        while ids := _calls(queue):
            with app.producer_or_acquire() as producer:
                producer.connection.ensure_connection(max_retries=0)
                for task_id in ids:
                    _forward_one(task_id, producer)
            if queue not in _unclaimed_queues():
                break


def _forward_one(task_id: int, producer: Any) -> None:
    """Lock a task, publish its call, and settle it as forwarded.

    The lock is committed before the broker gets the call. If this process dies in between, the task is
    rescued like that of any lost worker, and is repeated only if that is safe. Without the lock it would be
    sent again, and might run twice.
    """
    token = task_locks.new_token()
    for task in task_locks.lock([task_id], token, key=0, worker=WORKER_NAME):
        try:
            message = Message.of(task, registry.lookup(task.type), codec.decode(task.data))
            message_id = publish(message, producer)
        except Exception:
            db.retry_through_outages(partial(task_locks.unlock, [task_id], token))
            raise
        settle_with_retries([outcomes.forwarded(task, message_id)])


def publish(message: Message, producer: Any) -> str:
    """Send a stored call to its queue at the broker, and return its id there."""
    queue = app.amqp.queues[message.delivery_info["routing_key"]]
    properties = {key: value for key, value in message.properties.items() if key != "expiration"}
    producer.publish(
        message.whole_body(app),
        exchange="",
        routing_key=queue.name,
        declare=[queue],
        headers=message.headers,
        content_type=message.content_type,
        content_encoding=message.content_encoding,
        **properties,
    )
    return str(message.headers["id"])
