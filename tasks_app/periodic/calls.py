"""The durable task that a row's slot becomes."""

from datetime import datetime, timedelta
from typing import Any

from django_celery_beat.models import PeriodicTask
from kombu.utils import json as celery_json
from msgspec import ValidationError, convert

from tasks_app import payloads, registry
from tasks_app.celery_tasks import (
    CeleryTaskType,
    app,
    belfry_priority,
    belfry_queue,
    message_data,
    routing_of,
    tagged,
    untagged,
)
from tasks_app.decorator import task
from tasks_app.engine.enqueue import NewTask, Owner
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.base import is_privileged
from tasks_app.periodic.timing import KIND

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


def failure_for(row: PeriodicTask, error: Exception) -> NewTask:
    """A row that cannot fire fails like any other task, so it is on record and somebody is told."""
    reason = payloads.storable(f"The periodic task {row.name!r} cannot run: {error}", edge=1000)
    return NewTask(_fail.type, payloads.encode({"reason": reason}), name=row.name, owner=_owner(row))


def task_for(row: PeriodicTask, now: datetime) -> NewTask:
    if is_privileged(row.task):
        raise InvalidInput(f"{row.task} takes a permission of its own, so only a job may run it.")
    expires = row.expires or (now + timedelta(seconds=row.expire_seconds) if row.expire_seconds else None)
    task_type, data, chosen = _call(row, expires)
    if expires:
        chosen["expires"] = min((expires - now).total_seconds(), LONGEST_EXPIRY)
    options = task_type.options.replace(**chosen)
    # A name narrows a limit, which must go on counting every task of the type.
    name = None if options.running_limit else row.name
    return NewTask(task_type.name, data, options, name, owner=_owner(row))


def _call(row: PeriodicTask, expires: datetime | None) -> tuple[registry.TaskType, str, dict[str, Any]]:
    """Return the type, the data and the options that the row chooses."""
    args, kwargs = _parsed(row, "args", list), _parsed(row, "kwargs", dict)
    headers = {**_parsed(row, "headers", dict), "periodic_task_name": row.name}
    known = registry.lookup(row.task)
    if isinstance(known, CeleryTaskType):
        if route := known.route(args, kwargs, **routing_of(row)):
            return known, payloads.encode(message_data(args, kwargs, headers)), route
    elif known:
        priority = known.options.priority if row.priority is None else belfry_priority(row.priority)
        route = {"queue": belfry_queue(row.queue or known.options.queue), "priority": priority}
        return known, known.encode(known.name_arguments(args, kwargs)), route
    options = {**routing_of(row), "headers": headers, **({"expires": expires} if expires else {})}
    message = tagged({"task": row.task, "args": args, "kwargs": kwargs, "options": options})
    return publish.task_type, payloads.encode(message), {}


def _owner(row: PeriodicTask) -> Owner:
    return Owner(KIND, row.pk, step=None)


def _parsed(row: PeriodicTask, field: str, kind: type[list[Any] | dict[str, Any]]) -> Any:
    try:
        return convert(celery_json.loads(getattr(row, field) or "null") or kind(), kind)
    except (ValueError, ValidationError) as error:
        raise InvalidInput(f"Its {field} are not a JSON {kind.__name__}: {error}.") from None
