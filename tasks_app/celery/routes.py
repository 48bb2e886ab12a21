"""Where the project's Celery app sends its tasks, in Belfry's queues and priorities."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from celery.local import Proxy
from kombu.utils.functional import maybe_list

from tasks_app.core import codec
from tasks_app.core.celery_internals import project_app
from tasks_app.core.options import DEFAULT_QUEUE, OptionArguments
from tasks_app.models import Worker

EXCHANGE_OPTIONS = {"exchange", "routing_key"}
# For a queue that Celery calls "default" although it is not its default queue.
OTHER_DEFAULT_QUEUE = "celery.default"

# Its configuration decides the attributes of a Celery app, so it has no useful static type.
app: Any = Proxy(project_app)


def all_tasks() -> Mapping[str, Any]:
    _import_tasks(project_app())
    tasks: Mapping[str, Any] = app.tasks
    return tasks


@cache
def _import_tasks(app: Any) -> None:
    for module in (*maybe_list(app.conf.imports), *maybe_list(app.conf.include)):
        import_module(module)


def route(task: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **chosen: Any) -> OptionArguments | None:
    """Return the queue and priority that Celery would pick, or None if that is up to the broker."""
    options = {**routing_of(task), **chosen}
    names_only_an_exchange = "queue" not in options and options.keys() & EXCHANGE_OPTIONS
    found = task.app.amqp.router.route(options, task.name, args, kwargs, task)
    # A route may set no more than a priority.
    queue = found.get("queue", None if found.keys() & EXCHANGE_OPTIONS else task.app.amqp.default_queue)
    if names_only_an_exchange or queue is None or (queue.exchange and queue.exchange.type == "fanout"):
        return None
    return {"queue": belfry_queue(queue.name), "priority": belfry_priority(found.get("priority"))}


def usual_route(task: Any) -> OptionArguments:
    queues = task.app.amqp.queues
    known = set(queues)
    try:
        return route(task, (), {}) or {}
    except Exception:  # A router may need arguments, and a type has none.
        return {}
    finally:
        # Routing creates queues, and on Celery 5.5 a worker without -Q would consume them.
        for name in queues.keys() - known:
            queues.pop(name, None)


def routed_queues() -> set[str]:
    """Return the queues that the project's Celery tasks go to."""
    return {usual_route(task).get("queue", DEFAULT_QUEUE) for task in all_tasks().values()}


def routing_of(task_or_row: object) -> codec.Object:
    """Return the routing options that are set on a Celery task, or on a row of django-celery-beat."""
    given = {key: getattr(task_or_row, key, None) for key in ("queue", "exchange", "routing_key", "priority")}
    return {key: value for key, value in given.items() if value not in (None, "")}


def belfry_queue(queue: str) -> str:
    if queue == _default_queue(project_app()):
        return DEFAULT_QUEUE
    return OTHER_DEFAULT_QUEUE if queue == DEFAULT_QUEUE else queue


def celery_queue(queue: str) -> str:
    if queue == DEFAULT_QUEUE:
        return _default_queue(project_app())
    return DEFAULT_QUEUE if queue == OTHER_DEFAULT_QUEUE else queue


def served_queue(preferred: str, workers: Sequence[Worker]) -> str:
    """Return a queue for work that any worker can do. A project need not have one for every queue."""
    for queue in (preferred, DEFAULT_QUEUE):
        if any(worker.serves(queue) for worker in workers):
            return queue
    return min((queue for worker in workers for queue in worker.queues), default=preferred)


def belfry_priority(celery_priority: int | None) -> int:
    """On Redis Celery serves the lowest number first. Elsewhere, like Belfry, it serves the highest."""
    if celery_priority and _lowest_first(project_app()):
        return -int(celery_priority)
    return int(celery_priority or 0)


@lru_cache(maxsize=8)
def _default_queue(app: Any) -> str:
    return str(app.conf.task_default_queue)


@lru_cache(maxsize=8)
def _lowest_first(app: Any) -> bool:
    return bool(app.connection_for_write().transport.driver_type == "redis")
