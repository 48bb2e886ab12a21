"""Alerts that no beat runs, a queue has no worker, or the broker fails. Any live worker raises them."""

import time
from collections.abc import Collection

from tasks_app import conf, notifications
from tasks_app.engine import duties
from tasks_app.engine.database import db
from tasks_app.models import Beat, Worker
from tasks_app.notifications import Subject
from tasks_app.operations.monitoring import broker_health, health
from tasks_app.operations.reading import schedules

LOOK_SECONDS = 5.0
BROKER_LOOK_SECONDS = 10.0
NO_BEAT, NO_WORKER, NO_BROKER = "no_beat", "no_worker", "no_broker"

_first_seen: dict[str, dict[str, float]] = {}


@duties.every(LOOK_SECONDS)
def watch() -> None:
    _watch_beat()
    _watch_queues()


def _watch_beat() -> None:
    """Having no beat is no fault by itself, since `scheduler tick` may be firing the schedules.

    So the alert needs an overdue slot, or a beat that has gone silent.
    """
    trouble = ""
    if not Beat.objects.alive().exists():
        trouble = next(health.overdue_schedules(db.now()), "")
        if not trouble and Beat.objects.exists() and schedules.any_is_set():
            trouble = "No beat is running, so no schedule fires."
    begun, over = _changes(NO_BEAT, {""} if trouble else set(), conf.LOCK_TIMEOUT.value)
    beat = Subject("", "beat")
    notifications.report_lasting(
        NO_BEAT, [(beat, trouble) for _ in begun], [(beat, "Schedules fire again.") for _ in over]
    )


def _watch_queues() -> None:
    begun, over = _changes(NO_WORKER, health.unserved_queues(), conf.MAX_QUEUE_WAIT.value)

    def notices(names: set[str], text: str) -> list[notifications.Notice]:
        return [(Subject(name, f"queue {name}"), text.format(name)) for name in sorted(names)]

    notifications.report_lasting(
        NO_WORKER,
        notices(begun, "Tasks wait in the queue {!r}, and no worker serves it."),
        notices(over, "The queue {!r} no longer waits for a worker."),
    )


@duties.every(BROKER_LOOK_SECONDS)
def watch_broker() -> None:
    """Each host speaks for itself, or one that reaches the broker would keep closing the alert of another."""
    host, problems = conf.host_name(), broker_health.problems()
    begun, over = _changes(NO_BROKER, {host} if problems else set(), conf.LOCK_TIMEOUT.value)
    if over and problems:
        over = set()
    elif over - {host}:
        over -= {worker.host for worker in Worker.objects.alive()} - {host}
    meanwhile = "Stored tasks go on. Remote control, events and calls that are not stored do not."
    notifications.report_lasting(
        NO_BROKER,
        [(Subject(name, f"broker, from {name}"), f"{problems[0]}\n{meanwhile}") for name in begun],
        [(Subject(name, f"broker, from {name}"), "The broker works again.") for name in over],
    )


def _changes(scope: str, troubled: Collection[str], patience: float) -> tuple[set[str], set[str]]:
    """Return the troubles to report now, and the reported ones that are over.

    A trouble is reported only once this worker has seen it for `patience` seconds, so a restart raises no
    alert.
    """
    now, earlier = time.monotonic(), _first_seen.get(scope, {})
    since = _first_seen[scope] = {key: earlier.get(key, now) for key in troubled}
    reported = notifications.ongoing(scope)
    return {key for key in since if now - since[key] >= patience} - reported, reported - since.keys()
