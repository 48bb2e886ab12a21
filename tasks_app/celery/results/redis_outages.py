"""What stored calls keep in the database for a Redis result backend that is down, until it is back."""

import time
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from tasks_app.celery import database
from tasks_app.engine.database.forking import project_is_loading
from tasks_app.exceptions import Retry

PATIENCE_SECONDS = 0.25
DOWN_SECONDS = 5.0
CHORD_SIZES = "belfry_chord_sizes"  # A header.

# Celery tells the backend a chord's size just before it sends the last member, which can take it along.
unsent_sizes: ContextVar[dict[str, int] | None] = ContextVar("unsent_sizes", default=None)


class Probe:
    """Asks on a connection that has a short timeout, which the project's own need not have."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._client: Any = None
        self._down_until = self._up_until = 0.0

    def answers(self) -> bool:
        if time.monotonic() < self._down_until:
            return False
        if self._client is None:
            if (
                not database.in_worker and project_is_loading()
            ):  # A socket that is opened now may be inherited.
                return False
            quickly = {"socket_timeout": PATIENCE_SECONDS, "socket_connect_timeout": PATIENCE_SECONDS}
            pool = self._backend.ConnectionPool(
                **{**self._backend.connparams, **quickly, "retry_on_timeout": False}
            )
            self._client = self._backend.redis.Redis(connection_pool=pool)
        try:
            self._client.ping()
        except self._backend.redis.RedisError:
            self.note_failure()
            return False
        self._up_until = time.monotonic() + PATIENCE_SECONDS
        return True

    def has_just_answered(self) -> bool:
        """For a worker, which must not pay a round trip for each task."""
        return time.monotonic() < self._up_until or self.answers()

    def note_failure(self) -> None:
        self._up_until, self._down_until = 0.0, time.monotonic() + DOWN_SECONDS


def is_down(backend: Any) -> bool:
    """Always False for a backend of another kind."""
    probe: Probe | None = getattr(backend, "belfry_probe", None)
    return probe is not None and not probe.has_just_answered()


def take_unsent_sizes() -> dict[str, int] | None:
    if sizes := unsent_sizes.get():
        unsent_sizes.set(None)
    return sizes


def send_sizes(backend: Any, sizes: dict[str, int] | None) -> None:
    for group_id, size in (sizes or {}).items():
        type(backend).set_chord_size(backend, group_id, size)  # The backend's own method, which waits.


def prepare_for_member(backend: Any, sizes: dict[str, int] | None) -> None:
    """Redis counts the members of a chord. If one ended without it, the body would never be sent."""
    if is_down(backend):
        raise Retry(timedelta(seconds=DOWN_SECONDS))
    send_sizes(backend, sizes)
