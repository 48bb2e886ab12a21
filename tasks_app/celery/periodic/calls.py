"""The durable task that a row's slot becomes."""

import json
from datetime import datetime, timedelta
from functools import cache, cached_property
from typing import Any

from celery.result import denied_join_result
from django.db import transaction
from django.db.models import QuerySet
from msgspec import ValidationError, convert
from msgspec.structs import replace

from tasks_app.api.context import current_task
from tasks_app.api.tasks import task
from tasks_app.celery import durability
from tasks_app.celery.calling.collecting import collecting_calls
from tasks_app.celery.messages import tagged
from tasks_app.celery.periodic import lazy
from tasks_app.celery.periodic.rows import Row, read
from tasks_app.celery.routes import app, belfry_priority, belfry_queue, route, routing_of, served_queue
from tasks_app.celery.tasks import CeleryTaskType
from tasks_app.core import codec, registry
from tasks_app.core.celery_internals import project_app
from tasks_app.core.options import DEFAULT_QUEUE, TaskOptions
from tasks_app.engine.database import db
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.new_tasks import NewTask, Owner, encrypted_now
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.base import kinds
from tasks_app.models import Worker

LONGEST_EXPIRY = 10**9
# The options of an entry in the beat schedule that its row holds, and where an operator may change them.
IN_THE_ROW = frozenset({"queue", "exchange", "routing_key", "priority", "headers", "expire_seconds"})


@task(type="belfry.publish_to_celery", attempts=10, on_crash="fail")
def publish(task: str, args: list[Any], kwargs: codec.Object, options: codec.Object) -> None:
    """Make a call that is for the broker, which beat must not wait for."""
    call = codec.untagged({"args": args, "kwargs": kwargs, **options, "durable": False})
    sent = app.tasks[task].apply_async(**call) if task in app.tasks else app.send_task(task, **call)
    if sent:
        raise outcomes.Ended(outcomes.forwarded(current_task(), str(sent.id)))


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
        self._known, self._options = cache(_known), cache(TaskOptions.replace)
        self._entries, self._is_on = app.conf.beat_schedule, durability.is_on(project_app())

    def tasks_for(self, row: Row) -> list[NewTask]:
        """There may be none: an `apply_async` of the project's own can refuse the call."""
        # A name narrows a limit, which must go on counting every task of the type.
        return [
            replace(call, name=None if call.options.running_limit else row.name, owner=_owner(row))
            for call in map(encrypted_now, self._calls(row))
        ]

    def _calls(self, row: Row) -> list[NewTask]:
        known, entry = self._known(row.task), self._entries.get(row.name, {})
        args, kwargs = lazy.evaluated(_parsed(row, "args", list), _parsed(row, "kwargs", dict), entry)
        declared = entry.get("options") or {}
        options = {key: value for key, value in declared.items() if key not in IN_THE_ROW} | routing_of(row)
        from_beat = {"periodic_task_name": row.name, "celery_beat_task": True}
        options["headers"] = _parsed(row, "headers", dict) | from_beat
        if row.expires or row.expire_seconds:
            options["expires"] = row.expires or self._now + timedelta(seconds=row.expire_seconds)
        if known and not isinstance(known, CeleryTaskType):
            return [self._own_call(row, known, known.name_arguments(args, kwargs), options.get("expires"))]
        if (
            isinstance(known, CeleryTaskType)
            and self._is_on
            and durability.is_durable(known.task, options.get("durable"))
        ):
            call = codec.untagged({"args": args, "kwargs": kwargs})
            if route(known.task, **call, **routing_of(row)):
                # Beat awaits no result, so no result backend need hear of the call.
                with collecting_calls() as calls, denied_join_result():
                    known.task.apply_async(call["args"], call["kwargs"], **options)
                return calls
        message = {"task": row.task, "args": args, "kwargs": kwargs, "options": tagged(options)}
        return [NewTask(publish.type, codec.encode(message), self._publishing_options)]

    def _own_call(
        self, row: Row, known: registry.TaskType, data: codec.Object, expires: datetime | None
    ) -> NewTask:
        chosen: codec.Object = {}
        if row.queue:
            chosen["queue"] = row.queue if row.queue == DEFAULT_QUEUE else belfry_queue(row.queue)
        if row.priority is not None:
            chosen["priority"] = belfry_priority(row.priority)
        if expires:
            chosen["expires"] = min((expires - self._now).total_seconds(), LONGEST_EXPIRY)
        return NewTask(known.name, known.encode(codec.untagged(data)), self._options(known.options, **chosen))

    @cached_property
    def _publishing_options(self) -> TaskOptions:
        return publish.options.replace(queue=served_queue(DEFAULT_QUEUE, list(Worker.objects.alive())))


def run_now(chosen: QuerySet[Any]) -> int:
    """Enqueue the calls of rows, all or none, and return how many. It counts as no slot."""
    with transaction.atomic():
        caller, rows = Caller(db.now()), read(chosen)
        for row in rows:
            registry.require(row.task)
            row.expires = None
        return len(enqueue_all([call for row in rows for call in caller.tasks_for(row)]))


def _known(name: str) -> registry.TaskType | None:
    registry.discover()
    if name in kinds:
        raise InvalidInput(
            f"{name} is a kind of step, with permissions of its own, so only a job may run it."
        )
    return registry.lookup(name)


def _owner(row: Row) -> Owner:
    return Owner(row.owner_kind, row.pk, step=None)


def _parsed(row: Row, field: str, kind: type[list[Any] | codec.Object]) -> Any:
    """Celery's tags stay on the values."""
    try:
        return convert(json.loads(getattr(row, field) or "null") or kind(), kind)
    except (ValueError, ValidationError) as error:
        raise InvalidInput(f"Its {field} are not a JSON {kind.__name__}: {error}.") from None
