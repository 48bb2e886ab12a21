"""Where the project's Celery app sends its tasks, in Belfry's queues and priorities."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import celery
from kombu.utils.functional import maybe_list

from tasks_app.core.options import DEFAULT_QUEUE

EXCHANGE_OPTIONS = {"exchange", "routing_key"}

# Its configuration decides the attributes of a Celery app, so it has no useful static type.
app: Any = celery.current_app


def own_tasks() -> dict[str, Any]:
    for module in (*maybe_list(app.conf.imports), *maybe_list(app.conf.include)):
        import_module(module)
    return {name: task for name, task in app.tasks.items() if not name.startswith("celery.")}


def route(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **chosen: Any) -> dict[str, Any] | None:
    """Return the queue and priority that Celery would pick, or None if that is up to the broker."""
    options = {**routing_of(task), **chosen}
    names_only_an_exchange = "queue" not in options and options.keys() & EXCHANGE_OPTIONS
    found = task.app.amqp.router.route(options, task.name, args, kwargs, task)
    # A route may set no more than a priority.
    queue = found.get("queue", None if found.keys() & EXCHANGE_OPTIONS else task.app.amqp.default_queue)
    if names_only_an_exchange or queue is None or (queue.exchange and queue.exchange.type == "fanout"):
        return None
    return {"queue": belfry_queue(queue.name), "priority": belfry_priority(found.get("priority"))}


def usual_route(task: Any) -> dict[str, Any]:
    try:
        return route(task, (), {}) or {}
    except Exception:  # A router may need arguments, and a type has none.
        return {}


def routed_queues() -> set[str]:
    """Return the queues that the project's Celery tasks go to."""
    return {usual_route(task).get("queue", DEFAULT_QUEUE) for task in own_tasks().values()}


def routing_of(holder: object) -> dict[str, Any]:
    """Return the routing options that are set on a Celery task, or on a row of django-celery-beat."""
    given = {key: getattr(holder, key, None) for key in ("queue", "exchange", "routing_key", "priority")}
    return {key: value for key, value in given.items() if value not in (None, "")}


def belfry_queue(queue: str) -> str:
    return DEFAULT_QUEUE if queue == app.conf.task_default_queue else queue


def celery_queue(queue: str) -> str:
    return str(app.conf.task_default_queue) if queue == DEFAULT_QUEUE else queue


def belfry_priority(celery_priority: int | None) -> int:
    """On Redis Celery serves the lowest number first. Elsewhere, like Belfry, it serves the highest."""
    if celery_priority and app.connection_for_write().transport.driver_type == "redis":
        return -celery_priority
    return celery_priority or 0
