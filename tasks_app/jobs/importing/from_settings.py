"""The cron entries of SCHEDULER_CRON_TASKS, kept in step with the jobs table."""

import logging
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Annotated, Any

import msgspec
from django.conf import settings
from django.db import transaction
from django.utils.module_loading import import_string

from tasks_app import conf
from tasks_app.api.tasks import Task
from tasks_app.core import codec, registry
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import db
from tasks_app.exceptions import BelfryError, InvalidInput, WrongState
from tasks_app.jobs.defining import definitions, fields
from tasks_app.jobs.scheduling import service
from tasks_app.jobs.steps import Call
from tasks_app.jobs.steps.base import Arguments
from tasks_app.jobs.timetable.bookmarks import SETTINGS_ORIGIN
from tasks_app.models import Job
from tasks_app.models.jobs import Columns, Overlap
from tasks_app.schedules import Cron

CRON_TASKS: conf.Setting[dict[Any, Any]] = conf.Setting("SCHEDULER_CRON_TASKS", dict[Any, Any], {})

# Tells a job that stopped because its entry went, and starts when that is back, from one that was paused.
REMOVED_ORIGIN = "removed from settings"

logger = logging.getLogger("belfry")


class Entry(msgspec.Struct):
    """Any other key of an entry is a field of its job, or a task option."""

    task_name: str
    schedule: str
    module: str
    function: str
    params: list[Any] | Arguments | None = None
    maximum_parallel_instances: Annotated[int, msgspec.Meta(ge=0)] | None = None
    tz: str | None = None
    job_params: Any = None  # The job's `params`, since here that name stands for the function's arguments.


def five_field_cron(expression: str, tz: str | None = None) -> Cron:
    """Read a schedule as OTRS does, which ignores whatever follows the fifth field."""
    if isinstance(expression, str):
        expression = " ".join(expression.split()[:5])
    return Cron(expression, settings.TIME_ZONE if tz is None else tz)


def keep_in_step(*, spare_faulty: bool = True) -> None:
    """Define a job for each entry, and switch off those whose entries have gone.

    A faulty entry is logged. Its job goes on as it was last defined, unless `spare_faulty` is false.
    """
    defined: dict[str, Columns] = {}
    faulty: set[str] = set()
    with transaction.atomic():
        db.lock_named(CRON_TASKS.name)
        entries = CRON_TASKS.value
        names = {key: _name(given) for key, given in entries.items()}
        origins = dict(Job.objects.filter(name__in=names.values(), tenant=None).values_list("name", "origin"))
        for key in sorted(entries, key=str):
            try:
                if (name := names[key]) in defined:
                    raise InvalidInput(f"An earlier entry has the task name {name!r}.")
                defined[name] = _definition(entries[key], origins.get(name))
            except (BelfryError, msgspec.ValidationError) as error:
                logger.error("%s[%r] is skipped: %s", CRON_TASKS.name, key, error)
                if spare_faulty:
                    faulty.add(names[key])
        _define(defined.values())
        for job in Job.objects.filter(origin=SETTINGS_ORIGIN).exclude(name__in={*defined, *faulty}):
            comment = f"It has no entry in {CRON_TASKS.name}."
            definitions.update(job, is_active=False, origin=REMOVED_ORIGIN, comment=comment)


def _define(wanted: Collection[Columns]) -> None:
    """An entry may be sound and yet be refused, as when a follower needs its old time. The rest go on."""
    comment = f"From {CRON_TASKS.name}."
    try:
        definitions.define_many(wanted, comment=comment)
    except InvalidInput:
        for definition in wanted:
            try:
                definitions.define_many([definition], comment=comment)
            except InvalidInput as error:
                logger.error("The entry %r of %s is skipped: %s", definition["name"], CRON_TASKS.name, error)


def _name(given: object) -> str:
    return codec.storable(str(given.get("task_name"))).strip() if isinstance(given, Mapping) else ""


def _definition(given: Any, origin: str | None) -> Columns:
    """`origin` is that of the job which has the entry's name, if there is one."""
    entry = msgspec.convert(given, Entry, strict=False)
    name = entry.task_name.strip()
    if origin not in (None, SETTINGS_ORIGIN, REMOVED_ORIGIN):
        raise WrongState(f"The job {name!r} was not made from settings, so it is left as it is.")
    definition: Columns = {"is_active": True} if origin == REMOVED_ORIGIN else {}
    if entry.maximum_parallel_instances == 0:
        definition["overlap"] = Overlap.ALLOW
    elif entry.maximum_parallel_instances:
        definition["max_parallel_runs"] = entry.maximum_parallel_instances
    definition |= {key: value for key, value in given.items() if key not in Entry.__struct_fields__}
    definition |= {
        "name": name,
        "schedule": five_field_cron(entry.schedule, entry.tz),
        "steps": [_step(entry)],
        "params": entry.job_params,
        "origin": SETTINGS_ORIGIN,
    }
    fields.checked(definition)
    return definition


def _step(entry: Entry) -> Call:
    path = f"{entry.module}.{entry.function}"
    task_type = registry.require(path)
    if isinstance(entry.params, dict):
        return Call(path, **entry.params)
    return Call(path, **task_type.name_arguments(entry.params or [], {}))


def _named_functions() -> dict[str, Callable[[], registry.TaskType]]:
    """Settings are code, so naming a function in them registers it as @task would."""
    entries = (entry for entry in CRON_TASKS.value.values() if isinstance(entry, Mapping))
    paths = (
        f"{entry['module']}.{entry['function']}"
        for entry in entries
        if {"module", "function"} <= entry.keys()
    )
    return {path: partial(_task_type, path) for path in paths}


def _task_type(path: str) -> registry.TaskType:
    try:
        function = import_string(path)
        return (
            function.task_type
            if isinstance(function, Task)
            else registry.TaskType(path, function, TaskOptions())
        )
    except Exception as error:  # Importing runs the module, which can raise anything.
        raise InvalidInput(f"Cannot use {path} as a function: {error}.") from error


service.declarer(keep_in_step)
registry.adopters.append(_named_functions)
