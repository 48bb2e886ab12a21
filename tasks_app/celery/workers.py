"""What a Celery worker's process must know to run the project's tasks from the database."""

import logging
import os
from typing import Any

from celery import signals
from celery.concurrency import get_implementation, prefork
from celery.local import Proxy

from tasks_app.celery import database, forwarding
from tasks_app.celery.attempts import this_worker
from tasks_app.celery.routes import belfry_queue
from tasks_app.celery.tasks import CeleryTaskType
from tasks_app.core import registry

logger = logging.getLogger("belfry")


def join(worker: Any) -> None:
    """For a worker that claims tasks, before it forks."""
    for name, task in worker.app.tasks.items():  # A test may start each of its workers with another app.
        if isinstance(known := registry.lookup(name), CeleryTaskType) and known.task is not task:
            registry.register(CeleryTaskType(task))
    join_pool_process(worker.hostname, worker.time_limit, worker.soft_time_limit)
    database.forking_pid = (
        os.getpid() if issubclass(get_implementation(worker.pool_cls), prefork.TaskPool) else None
    )
    this_worker.consumer = Proxy(lambda: worker.consumer)


def join_pool_process(hostname: str, time_limit: float | None, soft_time_limit: float | None) -> None:
    database.in_worker = True
    this_worker.hostname = hostname
    this_worker.time_limit, this_worker.soft_time_limit = time_limit, soft_time_limit


def leave() -> None:
    """The process of a test outlives its worker."""
    database.in_worker, database.forking_pid = False, None


def join_without_claiming(worker: Any) -> None:
    """For a worker whose pool cannot run Belfry's tasks."""
    logger.warning(
        "With this pool, the worker gets Celery's calls through the broker, and runs no other task."
    )

    def start(**_: Any) -> None:
        stop = forwarding.start_for_own_queues(lambda: consumed_queues(worker.app))
        signals.worker_shutdown.connect(lambda **_: stop(), weak=False)

    signals.worker_ready.connect(start, weak=False)


def consumed_queues(app: Any) -> set[str]:
    return {belfry_queue(name) for name in app.amqp.queues.consume_from}
