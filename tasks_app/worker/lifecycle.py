"""Opening a station when a Celery worker starts, and closing it when the worker's last task has ended."""

import logging
from typing import Any

from celery import signals
from celery.concurrency import get_implementation, prefork, solo
from celery.platforms import EX_FAILURE
from celery.utils.text import str_to_list

from tasks_app.celery import workers
from tasks_app.celery.periodic import rows
from tasks_app.celery.routes import belfry_queue, routed_queues
from tasks_app.core import registry
from tasks_app.core.options import DEFAULT_QUEUE
from tasks_app.engine.publisher import publisher
from tasks_app.worker import monitoring
from tasks_app.worker.dispatcher import Dispatcher
from tasks_app.worker.station import Station

logger = logging.getLogger("belfry")


def join(worker: Any, options: dict[str, Any]) -> None:
    """Make a Celery worker, started with these command-line options, serve Belfry's queues."""
    registry.discover()
    if not issubclass(get_implementation(worker.pool_cls), prefork.TaskPool | solo.TaskPool):
        workers.join_without_claiming(worker)
        return
    workers.join(worker)
    monitoring.install()
    worker.app.steps["consumer"].add(Dispatcher)
    worker.belfry_station = Station(
        worker.hostname,
        queues=_queue_names(worker, options.get("queues")),
        excluded=_queue_names(worker, options.get("exclude_queues")),
    )
    signals.celeryd_after_setup.connect(_open)
    signals.worker_ready.connect(_outlive_killed_processes)
    signals.worker_shutdown.connect(_close)
    signals.worker_process_shutdown.connect(_flush)


def _queue_names(worker: Any, option: Any) -> list[str]:
    """Celery's default queue, whatever it is called, stands for Belfry's too."""
    names = list(str_to_list(option) or ())
    return [*dict.fromkeys([*names, *map(belfry_queue, names)])]


def _open(instance: Any, **_: Any) -> None:
    worker = instance.belfry_station.worker
    worker.concurrency = instance.concurrency
    worker.celery_queues = sorted(workers.consumed_queues(instance.app))
    if not worker.queues:
        # What Celery would keep from this worker, Belfry keeps from it too.
        foreign = (
            (routed_queues() | rows.celery_queues()) - workers.consumed_queues(instance.app) - {DEFAULT_QUEUE}
        )
        worker.excluded_queues = sorted({*worker.excluded_queues, *foreign})
    instance.belfry_station.open()


def _outlive_killed_processes(sender: Any, **_: Any) -> None:
    """Celery gives up if a pool process has ended before the broker first answers, however long that takes.

    Only one that could not start is a reason to. One that was killed is replaced, as it would be later.
    """
    pool = sender.pool
    if isinstance(sender.pool, prefork.TaskPool):
        pool.did_start_ok = lambda: all(process.exitcode != EX_FAILURE for process in pool._pool._pool)


def _close(sender: Any, **_: Any) -> None:
    sender.belfry_station.close()


def _flush(**_: Any) -> None:
    publisher.flush()
