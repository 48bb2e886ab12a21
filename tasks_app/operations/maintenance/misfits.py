"""What the database holds that this code could not run: its task type is gone, or its arguments have changed.

It is for the moment before a deploy, so the tables may be those of an earlier release.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from django.db import connection
from django.db.models import Count, TextField
from django.db.models.functions import Cast

from tasks_app.celery.messages import stored_places
from tasks_app.celery.periodic import rows as periodic_rows
from tasks_app.celery.periodic.lazy import PLACEHOLDER
from tasks_app.celery.tasks import CeleryTaskType
from tasks_app.core import codec, encryption, registry
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps.base import Step
from tasks_app.models import FutureTask, Job, WorkerTask

MOST_READ = 100_000  # Of each table of tasks, the oldest first. Types are checked for all.
PAGE_ROWS = 500

Misfit = tuple[str, str]  # What does not fit, and why.


def of_tasks() -> Iterator[Misfit]:
    counts: Counter[str] = Counter()
    examples: dict[str, int] = {}
    for model in WorkerTask, FutureTask:
        waiting = model.objects.filter(cancelled=False) if model is WorkerTask else model.objects.all()
        # A JobQueue's messages may be for a reader that takes them by hand.
        waiting, known = waiting.exclude(type__startswith="jobqueue."), []
        for name, count in waiting.order_by().values_list("type").annotate(Count("id")):
            if reason := _objection(registry.require, name):
                counts[reason] += count
            else:
                known.append(name)
        for task_id, *call in _oldest(waiting.filter(type__in=known)):
            if reason := _objection(_check_stored, *call):
                counts[reason] += 1
                examples.setdefault(reason, task_id)
    for reason, count in counts.items():
        example = f", such as #{examples[reason]}," if reason in examples else ""
        yield f"{count} waiting task{'s' * (count != 1)}{example}", reason


def of_jobs() -> Iterator[Misfit]:
    objection = cache(lambda steps: _objection(_check_steps, steps))
    jobs = Job.objects.filter(is_active=True).order_by("name")
    for name, steps in jobs.values_list("name", Cast("steps", TextField())):
        if reason := objection(steps):
            yield f"The job {name!r}", reason


def of_periodic_rows() -> Iterator[Misfit]:
    if not periodic_rows.are_installed():
        return
    rows = periodic_rows.model().objects.filter(enabled=True).order_by("name")
    for name, *call in rows.values_list("name", "task", "args", "kwargs"):
        if reason := _objection(_check_row, *call):
            yield f"The periodic task {name!r}", reason


def _objection(check: Callable[..., object], *arguments: Any) -> str | None:
    try:
        check(*arguments)
    except (InvalidInput, ValueError, TypeError, LookupError) as error:  # The last three: damaged JSON.
        return str(error)
    return None


def _oldest(tasks: Any) -> Iterator[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        present = connection.introspection.get_table_description(cursor, tasks.model._meta.db_table)
    names = [name for name in ("data", "headers") if name in {column.name for column in present}]
    rows = tasks.order_by("id").values_list("id", "type", *(Cast(name, TextField()) for name in names))
    after_id = 0
    for _ in range(MOST_READ // PAGE_ROWS):
        if not (page := list(rows.filter(id__gt=after_id)[:PAGE_ROWS])):
            return
        yield from page
        after_id = page[-1][0]


def _check_stored(name: str, data: str, headers: str | None = None) -> None:
    task_type, data = registry.require(name), encryption.decrypt(data)
    if not isinstance(task_type, CeleryTaskType):
        task_type.check_stored(codec.decode(data))
    elif (places := stored_places(headers)) is not None:
        _check_celery_call(
            task_type, *task_type.join_call(task_type.arguments_in(codec.decode(data)), places)
        )


def _check_celery_call(task_type: CeleryTaskType, args: list[Any], kwargs: codec.Object) -> None:
    """As Celery checks a call that is made, so a decorator or `typing=False` has the same say."""
    if task_type.task.typing and (check := getattr(task_type.task, "__header__", None)):
        try:
            check(*args, **kwargs)
        except TypeError as error:
            raise InvalidInput(f"{task_type.name}: {error}.") from None


def _check_steps(steps: str) -> None:
    for stored in codec.decode(steps):
        Step.from_json(stored)
        _check_stored(stored["type"], codec.encode(stored["data"]))


def _check_row(name: str, args_text: str | None, kwargs_text: str | None) -> None:
    task_type = registry.require(name)
    args, kwargs = json.loads(args_text or "null") or [], json.loads(kwargs_text or "null") or {}
    if isinstance(task_type, CeleryTaskType):
        _check_celery_call(task_type, args, kwargs)
    elif PLACEHOLDER not in (named := task_type.name_arguments(args, kwargs)).values():
        task_type.encode(codec.untagged(named))
