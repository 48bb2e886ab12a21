"""The remote-control commands by which Flower listens to a worker and revokes its tasks."""

import time
from typing import Any

from celery.utils.functional import maybe_list
from celery.worker.control import Panel

from tasks_app.core.notation import parse_id
from tasks_app.engine import control, db

# Flower asks for events every five seconds, unless it is catching up, and does not say when it leaves.
MONITOR_SILENCE_SECONDS = 120.0

_monitored_until = 0.0
_celerys_own: dict[str, Any] = dict(Panel.data)


def is_monitored(consumer: Any) -> bool:
    return bool(consumer.controller.task_events) or time.monotonic() < _monitored_until


def install() -> None:
    Panel.data.update(enable_events=_enable_events, revoke=_revoke, terminate=_terminate)


def _enable_events(state: Any) -> Any:
    global _monitored_until
    _monitored_until = time.monotonic() + MONITOR_SILENCE_SECONDS
    return _celerys_own["enable_events"](state)


def _revoke(state: Any, task_id: Any, **options: Any) -> Any:
    # Belfry's ids are numbers, and Celery's are UUIDs.
    if ids := [number for one in maybe_list(task_id) or () if (number := parse_id(str(one)))]:
        try:
            control.cancel(ids)
        finally:
            db.disconnect()  # This process forks the pool, which must not inherit a connection.
    return _celerys_own["revoke"](state, task_id, **options)


def _terminate(state: Any, signal: str, task_id: Any, **options: Any) -> Any:
    return _revoke(state, task_id, terminate=True, signal=signal)
