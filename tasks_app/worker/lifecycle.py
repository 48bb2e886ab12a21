"""Opening a station when a Celery worker starts, and closing it when the worker's last task has ended."""

import logging
from typing import Any

from celery import signals
from celery.concurrency import get_implementation, prefork, solo
from celery.utils.text import str_to_list

from tasks_app import registry
from tasks_app.engine.courier import courier
from tasks_app.engine.station import Station
from tasks_app.options import DEFAULT_QUEUE
from tasks_app.worker import monitoring
from tasks_app.worker.dispatcher import Dispatcher

logger = logging.getLogger("belfry")


def join(worker: Any, options: dict[str, Any]) -> None:
    """Make a Celery worker, started with these command-line options, serve Belfry's queues."""
    if not issubclass(get_implementation(worker.pool_cls), prefork.TaskPool | solo.TaskPool):
        logger.warning("This worker runs no Belfry tasks: only the prefork and solo pools can stop a task.")
        return
    registry.discover()
    monitoring.install()
    worker.app.steps["consumer"].add(Dispatcher)
    worker.belfry_station = Station(
        worker.hostname,
        queues=_queue_names(worker, options.get("queues")),
        excluded=_queue_names(worker, options.get("exclude_queues")),
    )
    signals.celeryd_after_setup.connect(_open)
    signals.worker_shutdown.connect(_close)
    signals.worker_process_shutdown.connect(_flush)


def _queue_names(worker: Any, option: Any) -> list[str]:
    """Celery's default queue, whatever it is called, stands for Belfry's too."""
    names = list(str_to_list(option) or ())
    return [*names, DEFAULT_QUEUE] if worker.app.conf.task_default_queue in names else names


def _open(instance: Any, **_: Any) -> None:
    instance.belfry_station.worker.concurrency = instance.concurrency
    instance.belfry_station.open()


def _close(sender: Any, **_: Any) -> None:
    sender.belfry_station.close()


def _flush(**_: Any) -> None:
    courier.flush()
