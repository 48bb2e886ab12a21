"""In the worker's main process: hearing the doorbell, and giving Belfry turns in the pool."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from celery import bootsteps
from celery.worker import state
from kombu import Consumer, Message, Queue

from tasks_app.engine import wakeups
from tasks_app.worker import events, monitoring
from tasks_app.worker.drain import Drainer
from tasks_app.worker.station import Station

TURN_SECONDS = 1.0

logger = logging.getLogger("belfry")


def take_turn(worker: str, folder: Path, queue: str, seconds: float, monitored_as: str | None) -> bool:
    """Runs in a pool process. Return whether the queue may have more."""
    events.speak_as(monitored_as)
    try:
        return Drainer.of_this_process(worker, folder).drain(queue, seconds)
    except Exception:
        logger.exception("Cannot work on the queue %s.", queue)
        return False


class Dispatcher(bootsteps.ConsumerStep):
    """Stands in the worker's line for a pool process like a Celery task's request, at most once at a time.

    So a busy worker hoards no rings, ordinary tasks keep their place, and a turn costs none of the
    tracing, logging and reconnecting that surround a Celery task.
    """

    name = "belfry.Dispatcher"
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def include_if(self, parent: Any) -> bool:
        return hasattr(parent.controller, "belfry_station")

    def start(self, parent: Any) -> None:
        # Celery empties its line whenever it reconnects to the broker, and then starts this step again.
        self._consumer = parent
        self._station: Station = parent.controller.belfry_station
        self._rung: dict[str, None] = {}
        self._in_line = False
        super().start(parent)

    def stop(self, parent: Any) -> None:
        # Without a connection, as while the broker stays down, there is no consumer left to cancel.
        if parent.connection is not None:
            super().stop(parent)

    def get_consumers(self, channel: Any) -> list[Consumer]:
        name = f"{wakeups.EXCHANGE.name}.{self._station.folder.name}.{self._station.worker.pid}"
        bell = Queue(name, wakeups.EXCHANGE, durable=False, exclusive=True, auto_delete=True)
        return [Consumer(channel, [bell], callbacks=[self._hear], accept=["json"], no_ack=True)]

    def _hear(self, queue: Any, message: Message | None = None) -> None:
        if isinstance(queue, str) and self._station.worker.serves(queue):
            self._rung[queue] = None
            self._get_in_line()

    def _get_in_line(self) -> None:
        if self._rung and not self._in_line and state.should_stop is None:
            self._in_line = True
            self._consumer.on_task_request(self)

    def execute_using_pool(self, pool: Any) -> None:
        """Called by Celery when a pool process is free."""
        self._in_line = False
        queue = next(iter(self._rung))
        del self._rung[queue]
        others_wait = self._rung or len(state.reserved_requests) > len(state.active_requests)
        station = self._station
        monitored_as = station.name if monitoring.is_monitored(self._consumer) else None
        turn = pool.apply_async(
            take_turn,
            args=(station.worker.id, station.folder, queue, 0 if others_wait else TURN_SECONDS, monitored_as),
            callback=partial(self._turn_over, queue),
        )
        if turn is not None:
            # The worker's time limits are for one Celery task. A turn has many, each with its own timeout.
            turn._timeout = turn._soft_timeout = None
        if self._rung:
            self._consumer.call_soon(self._get_in_line)

    def _turn_over(self, queue: str, more: bool) -> None:
        if more:
            self._consumer.call_soon(self._hear, queue)
