"""Keeping a call from waiting for a Redis result backend that is down.

Celery subscribes to a call's result before it sends the call, and tries that for 20 seconds. A stored call
needs no Redis, so here the subscription is put off until somebody waits for the result. The size of a chord
and a task's result are put off too.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import states

from tasks_app.celery import attempts, durability
from tasks_app.celery.results.redis_outages import Probe, unsent_sizes
from tasks_app.celery.results.reports import Report
from tasks_app.celery.serialized import to_text


class Subscriptions:
    """Takes the place of three methods of one backend's result consumer."""

    def __init__(self, backend: Any, consumer: Any, probe: Probe) -> None:
        self._backend, self._consumer, self._probe = backend, consumer, probe
        self._subscribe, consumer.consume_from = consumer.consume_from, self._consume_from
        self._unsubscribe, consumer.cancel_for = consumer.cancel_for, self._cancel_for
        self._drain, consumer.drain_events = consumer.drain_events, self._drain_events
        self._put_off: set[str] = set()

    def _consume_from(self, task_id: str) -> None:
        if task_id not in self._put_off and self._probe.answers():
            self._subscribe(task_id)
        else:
            self._put_off.add(task_id)

    def _cancel_for(self, task_id: str) -> None:
        """Celery calls this whenever a result object is dropped."""
        if task_id in self._put_off:
            self._put_off.discard(task_id)
        elif (
            self._backend.get_key_for_task(task_id) in self._consumer.subscribed_to and self._probe.answers()
        ):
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


class Writes:
    """Takes the place of two methods of one backend."""

    def __init__(self, backend: Any, probe: Probe) -> None:
        self._backend, self._probe = backend, probe
        self._set_size, backend.set_chord_size = backend.set_chord_size, self._set_chord_size
        self._store, backend.store_result = backend.store_result, self._store_result

    def _set_chord_size(self, group_id: str, chord_size: int) -> None:
        if self._probe.answers():
            self._set_size(group_id, chord_size)
        else:
            unsent_sizes.set({**(unsent_sizes.get() or {}), str(group_id): chord_size})

    def _store_result(
        self, task_id: str, result: Any, state: str, traceback: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        """A stored task that has done its work must not fail for want of Redis. `endings` tells it later."""
        store = partial(self._store, task_id, result, state, traceback, *args, **kwargs)
        if not ((attempt := attempts.current.get()) and attempt.id == str(task_id)):
            return store()
        if attempt.message.payload[2].get("chord"):  # Its body may be sent, and read the result, at once.
            return store()
        if self._probe.has_just_answered():
            try:
                return store()
            except self._backend.redis.RedisError:
                self._probe.note_failure()
        if state in states.READY_STATES:
            meta = {"result": self._backend.encode_result(result, state), "traceback": traceback}
            attempt.report = Report(state, to_text(self._backend.encode(meta)), is_unsent=True)
        return result


def guard(set_up: Callable[..., None], consumer: Any, backend: Any, *args: Any, **kwargs: Any) -> None:
    """Sentinel finds its server in a way of its own, and is left as it is."""
    set_up(consumer, backend, *args, **kwargs)
    classes = {each.__name__ for each in type(backend).__mro__ if each.__module__ == "celery.backends.redis"}
    if classes == {"RedisBackend"} and durability.is_on(backend.app):
        backend.belfry_probe = probe = Probe(backend)
        Subscriptions(backend, consumer, probe)
        Writes(backend, probe)
