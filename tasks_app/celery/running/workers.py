"""What a Celery worker's process must know to run the project's tasks from the database."""

import logging
import os
from typing import Any

from celery import signals
from celery.concurrency import get_implementation, prefork
from celery.local import Proxy

from tasks_app.celery import database
from tasks_app.celery.periodic import rows
from tasks_app.celery.routes import OTHER_DEFAULT_QUEUE, belfry_queue, routed_queues
from tasks_app.celery.running import forwarding
from tasks_app.celery.running.worker_settings import this_worker
from tasks_app.celery.tasks import CeleryTaskType
from tasks_app.core import registry
from tasks_app.core.options import DEFAULT_QUEUE
from tasks_app.models import Worker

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
        stop = forwarding.start_for_own_queues(lambda: _consumed_queues(worker.app))
        signals.worker_shutdown.connect(lambda **_: stop(), weak=False)

    signals.worker_ready.connect(start, weak=False)


def match_queues(worker: Worker, app: Any) -> None:
    """Give a worker the calls that Celery would give it, and keep the others from it."""
    consumed, routed = _consumed_queues(app), routed_queues() | rows.celery_queues()
    declared = {*map(belfry_queue, app.amqp.Queues(app.conf.task_queues))}
    excluded = {*worker.excluded_queues}
    # In -Q and -X, "default" stands for Celery's default queue too, unless Celery has another of that name.
    has_other_default = OTHER_DEFAULT_QUEUE in routed | declared
    if has_other_default and DEFAULT_QUEUE in consumed:
        excluded.discard(DEFAULT_QUEUE)
    if not worker.queues or (DEFAULT_QUEUE in worker.queues and not has_other_default):
        consumed.add(DEFAULT_QUEUE)
    if not worker.queues:
        excluded |= routed - consumed
    worker.celery_queues, worker.excluded_queues = sorted(consumed), sorted(excluded)


def _consumed_queues(app: Any) -> set[str]:
    return {belfry_queue(name) for name in app.amqp.queues.consume_from}
