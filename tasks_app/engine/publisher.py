"""The thread that carries this process's events to the broker, so that nobody else waits for it."""

import atexit
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from celery import Celery
from django.db import connections
from kombu import Producer

from tasks_app.core import celery_internals
from tasks_app.engine.database.forking import project_is_loading

Delivery = Callable[[Celery, Producer], None]

PAUSE = 0.01  # After each round, so that a burst of events wakes the thread only now and then.
PAUSE_AFTER_FAILURE = 0.5
MAX_WAITING = 256
TRANSPORT_OPTIONS = {
    "max_retries": 0,
    "socket_timeout": 2,
    "socket_connect_timeout": 2,
    "read_timeout": 2,
    "write_timeout": 2,
}
NOT_AVAILABLE = "The broker is not available. Tasks are safe in the database. (%s)"

logger = logging.getLogger("belfry")


class Publisher:
    """Delivery is best effort: what the broker cannot take is dropped, since the database has the truth."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.flush)

    def _reset(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[Delivery] = []
        self._under_way: deque[Delivery] = deque()
        self._thread: threading.Thread | None = None
        self._producer: Producer | None = None
        self._failing = False

    def send(self, delivery: Delivery) -> None:
        if self._thread is None and project_is_loading():
            self._deliver_without_thread(delivery)
            return
        with self._changed:
            if len(self._waiting) >= MAX_WAITING:
                return
            self._waiting.append(delivery)
            self._changed.notify_all()
            if self._thread is None:
                app = celery_internals.current_app()
                self._thread = threading.Thread(target=self._run, args=(app,), name="publisher", daemon=True)
                self._thread.start()

    def _deliver_without_thread(self, delivery: Delivery) -> None:
        app = celery_internals.current_app()
        try:
            with app.connection_for_write(transport_options=TRANSPORT_OPTIONS) as connection:
                delivery(app, Producer(connection))
        except Exception as error:
            logger.warning(NOT_AVAILABLE, error)

    def flush(self, timeout: float = 1.0) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._waiting or self._under_way), timeout)

    def _run(self, app: Celery) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                self._under_way.extend(self._waiting)
                self._waiting.clear()
            # A connection that went stale fails once, and a new one may well work.
            delivered = self._deliver(app) or self._deliver(app)
            connections.close_all()  # `belfry://` may have opened one, which a web process must not keep.
            with self._changed:
                self._under_way.clear()
                self._changed.notify_all()
            time.sleep(PAUSE if delivered else PAUSE_AFTER_FAILURE)

    def _deliver(self, app: Celery) -> bool:
        reconnecting = self._producer is None
        try:
            if self._producer is None:
                self._producer = Producer(app.connection_for_write(transport_options=TRANSPORT_OPTIONS))
            while self._under_way:
                self._under_way[0](app, self._producer)
                self._under_way.popleft()
        except Exception as error:
            if reconnecting and not self._failing:
                self._failing = True
                logger.warning(NOT_AVAILABLE, error)
            with suppress(Exception):
                self._producer.connection.collect()  # type: ignore[union-attr]
            self._producer = None
            return False
        self._failing = False
        return True


publisher = Publisher()
