"""What a Celery worker's process must know to run the project's tasks from the database."""

import logging
import os
import threading
from typing import Any

from celery import signals
from celery.concurrency import get_implementation, prefork
from celery.local import Proxy

from tasks_app.celery import database, forwarding
from tasks_app.celery.attempts import this_worker
from tasks_app.celery.routes import belfry_queue

FAREWELL_SECONDS = 5

logger = logging.getLogger("belfry")


def join(worker: Any) -> None:
    """For a worker that claims tasks, before it forks."""
    database.in_worker = True
    database.forking_pid = (
        os.getpid() if issubclass(get_implementation(worker.pool_cls), prefork.TaskPool) else None
    )
    this_worker.hostname = worker.hostname
    this_worker.consumer = Proxy(lambda: worker.consumer)
    this_worker.time_limit, this_worker.soft_time_limit = worker.time_limit, worker.soft_time_limit


def join_without_claiming(worker: Any) -> None:
    """For a worker whose pool cannot run Belfry's tasks."""
    logger.warning(
        "With this pool, the worker gets Celery's calls through the broker, and runs no other task."
    )
    stopping = threading.Event()
    arguments = lambda: consumed_queues(worker.app), stopping
    thread = threading.Thread(
        target=forwarding.keep_forwarding, args=arguments, name="forwarding", daemon=True
    )

    def stop(**_: Any) -> None:
        stopping.set()
        thread.join(FAREWELL_SECONDS)

    signals.worker_ready.connect(lambda **_: thread.start(), weak=False)
    signals.worker_shutdown.connect(stop, weak=False)


def consumed_queues(app: Any) -> set[str]:
    return {belfry_queue(name) for name in app.amqp.queues.consume_from}
