"""The durable task that a row's slot becomes."""

import json
from datetime import datetime, timedelta
from functools import cache, cached_property
from typing import Any

from celery.app.routes import MapRoute
from msgspec import ValidationError, convert

from tasks_app.api.tasks import task
from tasks_app.celery.periodic.rows import Row
from tasks_app.celery.periodic.timing import KIND
from tasks_app.celery.routes import app, belfry_priority, belfry_queue, route, routing_of
from tasks_app.celery.tasks import CeleryTaskType, message_data, tagged, untagged
from tasks_app.core import codec, registry
from tasks_app.core.options import DEFAULT_QUEUE, TaskOptions
from tasks_app.engine.enqueue import NewTask, Owner
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.base import kinds
from tasks_app.models import Worker

LONGEST_EXPIRY = 10**9


@task(type="belfry.publish_to_celery", attempts=10, on_crash="fail")
def publish(task: str, args: list[Any], kwargs: dict[str, Any], options: dict[str, Any]) -> str:
    """Hand a call that cannot run here to the broker. The result is its id in Celery."""
    call = untagged({"args": args, "kwargs": kwargs, **options})
    sent = app.tasks[task].apply_async(**call) if task in app.tasks else app.send_task(task, **call)
    return str(sent.id)


@task(type="belfry.broken_periodic_task")
def _fail(reason: str) -> None:
    raise InvalidInput(reason)


def failure_for(row: Row, error: Exception) -> NewTask:
    """A row that cannot fire fails like any other task, so it is on record and somebody is told."""
    reason = codec.storable(f"The periodic task {row.name!r} cannot run: {error}", edge=1000)
    return NewTask(_fail.type, codec.encode({"reason": reason}), name=row.name, owner=_owner(row))


class Caller:
    """Makes the tasks of one firing. What its rows have in common is worked out once."""

    def __init__(self, now: datetime) -> None:
        self._now = now
        self._workers = list(Worker.objects.alive())
        self._routers_read_arguments = not all(type(each) is MapRoute for each in app.amqp.router.routes)
        self._known, self._queue, self._priority = cache(_known), cache(belfry_queue), cache(belfry_priority)
        self._options = cache(TaskOptions.replace)
        self._routes: dict[tuple[Any, ...], dict[str, Any] | None] = {}

    def task_for(self, row: Row) -> NewTask:
        now = self._now
        expires = row.expires or (now + timedelta(seconds=row.expire_seconds) if row.expire_seconds else None)
        task_type, data, chosen = self._call(row, expires)
        if expires:
            chosen = {**chosen, "expires": min((expires - now).total_seconds(), LONGEST_EXPIRY)}
        options = self._options(task_type.options, **chosen)
        # A name narrows a limit, which must go on counting every task of the type.
        name = None if options.running_limit else row.name
        return NewTask(task_type.name, data, options, name, owner=_owner(row))

    def _call(self, row: Row, expires: datetime | None) -> tuple[registry.TaskType, str, dict[str, Any]]:
        """Return the type, the data and the options that the row chooses."""
        known = self._known(row.task)
        args, kwargs = _parsed(row, "args", list), _parsed(row, "kwargs", dict)
        headers = {**_parsed(row, "headers", dict), "periodic_task_name": row.name}
        if isinstance(known, CeleryTaskType):
            if chosen := self._route(row, known, args, kwargs):
                return known, codec.encode(message_data(args, kwargs, headers)), chosen
        elif known:
            priority = known.options.priority if row.priority is None else self._priority(row.priority)
            chosen = {"queue": self._queue(row.queue or known.options.queue), "priority": priority}
            return known, known.encode(untagged(known.name_arguments(args, kwargs))), chosen
        options = {**routing_of(row), "headers": headers, **(tagged({"expires": expires}) if expires else {})}
        message = {"task": row.task, "args": args, "kwargs": kwargs, "options": options}
        return publish.task_type, codec.encode(message), {"queue": self._publishing_queue}

    def _route(self, row: Row, known: CeleryTaskType, args: Any, kwargs: Any) -> dict[str, Any] | None:
        arguments = (row.args, row.kwargs) if self._routers_read_arguments else ()
        key = row.task, row.queue, row.exchange, row.routing_key, row.priority, *arguments
        if key not in self._routes:
            found = route(known.task, **untagged({"args": args, "kwargs": kwargs}), **routing_of(row))
            self._routes[key] = None if found and self._would_stray(found["queue"]) else found
        return self._routes[key]

    def _would_stray(self, queue: str) -> bool:
        """Whether a worker without `-Q`, too old to know the queue, would take what Celery keeps from it."""
        is_everybody_s = queue == DEFAULT_QUEUE or queue in app.amqp.queues.consume_from
        return not is_everybody_s and any(not each.queues and each.serves(queue) for each in self._workers)

    @cached_property
    def _publishing_queue(self) -> str:
        """Any worker can publish, and a project need not have one for the default queue."""
        if any(worker.serves(DEFAULT_QUEUE) for worker in self._workers):
            return DEFAULT_QUEUE
        return min((queue for worker in self._workers for queue in worker.queues), default=DEFAULT_QUEUE)


def _known(name: str) -> registry.TaskType | None:
    registry.discover()
    if name in kinds:
        raise InvalidInput(
            f"{name} is a kind of step, with permissions of its own, so only a job may run it."
        )
    return registry.lookup(name)


def _owner(row: Row) -> Owner:
    return Owner(KIND, row.pk, step=None)


def _parsed(row: Row, field: str, kind: type[list[Any] | dict[str, Any]]) -> Any:
    """Celery's tags stay on the values."""
    try:
        return convert(json.loads(getattr(row, field) or "null") or kind(), kind)
    except (ValueError, ValidationError) as error:
        raise InvalidInput(f"Its {field} are not a JSON {kind.__name__}: {error}.") from None
