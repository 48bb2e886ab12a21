"""Keeping a call from waiting for a Redis result backend that is down.

Celery subscribes to a call's result before it sends the call, and tries that for 20 seconds. A stored call
needs no Redis, so here the subscription is put off until somebody waits for the result.
"""

import time
from collections.abc import Callable
from typing import Any

from celery import states

from tasks_app.celery import publishing
from tasks_app.engine.loading import is_loading

PATIENCE_SECONDS = 0.25
DOWN_SECONDS = 5.0


class Subscriptions:
    """Takes the place of three methods of one backend's result consumer."""

    def __init__(self, backend: Any, consumer: Any) -> None:
        self._backend, self._consumer = backend, consumer
        self._subscribe, consumer.consume_from = consumer.consume_from, self._consume_from
        self._unsubscribe, consumer.cancel_for = consumer.cancel_for, self._cancel_for
        self._drain, consumer.drain_events = consumer.drain_events, self._drain_events
        self._put_off: set[str] = set()
        self._probe: Any = None
        self._down_until = 0.0

    def _consume_from(self, task_id: str) -> None:
        if task_id not in self._put_off and self._answers():
            self._subscribe(task_id)
        else:
            self._put_off.add(task_id)

    def _cancel_for(self, task_id: str) -> None:
        """Celery calls this whenever a result object is dropped."""
        if task_id in self._put_off:
            self._put_off.discard(task_id)
        elif self._backend.get_key_for_task(task_id) in self._consumer.subscribed_to and self._answers():
            self._unsubscribe(task_id)

    def _drain_events(self, timeout: float | None = None) -> None:
        if not self._put_off:
            self._drain(timeout=timeout)
        for task_id in [*self._put_off]:
            self._subscribe(task_id)
            self._put_off.discard(task_id)
            # It may have ended before the subscription, and Redis keeps no message.
            if (meta := self._backend.get_task_meta(task_id))["status"] in states.READY_STATES:
                self._consumer.on_state_change(meta, None)

    def _answers(self) -> bool:
        """Ask on a connection that has a short timeout, which the project's own need not have."""
        if time.monotonic() < self._down_until:
            return False
        if self._probe is None:
            if is_loading():  # A socket that is opened now may be inherited.
                return False
            quickly = {"socket_timeout": PATIENCE_SECONDS, "socket_connect_timeout": PATIENCE_SECONDS}
            pool = self._backend.ConnectionPool(
                **{**self._backend.connparams, **quickly, "retry_on_timeout": False}
            )
            self._probe = self._backend.redis.Redis(connection_pool=pool)
        try:
            self._probe.ping()
        except self._backend.redis.RedisError:
            self._down_until = time.monotonic() + DOWN_SECONDS
            return False
        return True


def guard(set_up: Callable[..., None], consumer: Any, backend: Any, *args: Any, **kwargs: Any) -> None:
    """Sentinel finds its server in a way of its own, and is left as it is."""
    set_up(consumer, backend, *args, **kwargs)
    classes = {each.__name__ for each in type(backend).__mro__ if each.__module__ == "celery.backends.redis"}
    if classes == {"RedisBackend"} and publishing.is_on(backend.app):
        Subscriptions(backend, consumer)
