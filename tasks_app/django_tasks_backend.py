"""A backend for Django's Tasks API: `django.tasks` from Django 6 on, and django-tasks before that."""

import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from datetime import datetime
from functools import partial
from traceback import format_exception
from typing import TYPE_CHECKING, Any

import django
import msgspec
from asgiref.sync import sync_to_async
from django.apps import apps
from django.db import Error, transaction
from django.utils import timezone

from tasks_app import conf
from tasks_app.api import context
from tasks_app.api.context import current_task
from tasks_app.core import codec, django_internals, registry
from tasks_app.core.notation import parse_id
from tasks_app.core.options import TaskOptions
from tasks_app.engine import control
from tasks_app.engine.database import db_errors
from tasks_app.engine.enqueueing.enqueue import enqueue
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import InvalidInput
from tasks_app.models import RunStatus, TaskRun, WorkerTask

if TYPE_CHECKING or django.VERSION < (6, 0):
    from django_tasks import base, exceptions, signals, utils
    from django_tasks.backends.base import BaseTaskBackend
else:
    from django.tasks import base, exceptions, signals
    from django.tasks.backends.base import BaseTaskBackend
    from django.utils import json as utils

HEADER = "django"  # What the API knows about a call besides its arguments.
FORMAT_1_KEY = "__django__"  # In the data of format 1, it holds that and the arguments by position.

Status = base.TaskResultStatus
if TYPE_CHECKING:
    Task = base.Task[..., Any]
    Result = base.TaskResult[Any]
else:
    Task, Result = base.Task, base.TaskResult  # Django's own classes take no parameters.

_defined: dict[str, Task] = {}


class BelfryBackend(BaseTaskBackend):
    """`OPTIONS` are task options, such as `attempts` and `timeout`, for every task of the backend."""

    supports_async_task = supports_defer = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        self.task_options = TaskOptions().replace(**self.options)

    def validate_task(self, task: Task) -> None:
        """Django calls this for every task that is defined, which is how a worker comes to know them."""
        super().validate_task(task)
        _defined.setdefault(task.module_path, task)

    def enqueue(self, task: Task, args: Any, kwargs: Any) -> Result:
        self.validate_task(task)
        args, kwargs = _as_stored(args), _as_stored(kwargs)
        data, places = registry.require(task.module_path).split_call(args, kwargs)
        call = {**places, "backend": self.alias, "run_after": task.run_after and task.run_after.isoformat()}
        new = NewTask(
            task.module_path,
            codec.encode(data),
            _options(task, self),
            run_after=task.run_after,
            headers={HEADER: call},
        )
        task_id = enqueue(_encrypted_if_asked(new, call))
        result = _new_result(task, task_id, args, kwargs, timezone.now())
        transaction.on_commit(partial(signals.task_enqueued.send_robust, type(self), task_result=result))
        return result

    def get_result(self, result_id: str) -> Result:
        if (task_id := parse_id(str(result_id))) is None:
            raise exceptions.TaskResultDoesNotExist(result_id)
        return _read_result(task_id)


class DjangoTaskType(registry.TaskType):
    def __init__(self, task: Task) -> None:
        self.task = task
        without_context = partial(task.func, None) if task.takes_context else task.func
        super().__init__(task.module_path, without_context, _options(task, task.get_backend()))
        self.signature_may_mislead = hasattr(task.func, "__wrapped__")

    @property
    def origin(self) -> str:
        return f"a Django task in {self.task.func.__module__}"

    def arguments_in(self, data: codec.Object) -> codec.Object:
        kwargs = dict(data)
        return self.name_arguments(kwargs.pop(FORMAT_1_KEY, {}).get("args", ()), kwargs)

    def misfit(self, data: codec.Object, task: registry.StoredCall) -> str | None:
        return None if FORMAT_1_KEY in data else self.misfit_of_split_call(data, task.headers.get(HEADER, {}))

    def call(self, data: codec.Object) -> Any:
        if self.is_coroutine:
            return _await()
        result = _start()
        try:
            value = _as_stored(result.task.call(*_arguments(result), **result.kwargs))
        except BaseException as error:
            _fail(result, error)
            raise
        _finish(_succeeded(result, value, timezone.now()))
        return value


async def _await() -> Any:
    result = await sync_to_async(_start)()
    try:
        value = _as_stored(await result.task.acall(*_arguments(result), **result.kwargs))
    except BaseException as error:
        await sync_to_async(_fail)(result, error)
        raise
    await sync_to_async(_finish)(_succeeded(result, value, timezone.now()))
    return value


def _as_stored(value: Any) -> Any:
    """Django allows keys that are not text, as in `{1: 2}`. Storing them as JSON makes them text."""
    return json.loads(json.dumps(utils.normalize_json(value)))


def _start() -> Result:
    try:
        result = _read_result(current_task().id)
    except Error as error:
        if not db_errors.is_transient(error):
            raise
        raise outcomes.Ended(outcomes.without_database(current_task(), error)) from None
    signals.task_started.send_robust(type(result.task.get_backend()), task_result=result)
    return result


def _arguments(result: Result) -> list[Any]:
    return [base.TaskContext(task_result=result), *result.args] if result.task.takes_context else result.args


def _fail(result: Result, error: BaseException) -> None:
    if outcomes.is_final(current_task(), error):
        errors = [*result.errors, _raised(error)]
        _finish(replace(result, status=Status.FAILED, finished_at=timezone.now(), errors=errors))


def _finish(result: Result) -> None:
    signals.task_finished.send_robust(type(result.task.get_backend()), task_result=result)


def _options(task: Task, backend: BaseTaskBackend) -> TaskOptions:
    usual = backend.task_options if isinstance(backend, BelfryBackend) else TaskOptions()
    options = usual.replace(queue=task.queue_name, priority=int(task.priority))
    # A call that was given another backend has chosen that one's limits.
    is_as_defined = _defined.get(task.module_path, task).backend == backend.alias
    return options.as_declared() if is_as_defined else msgspec.structs.replace(options, inherited=())


def _new_result(
    task: Task, task_id: int, args: Sequence[Any], kwargs: Mapping[str, Any], enqueued_at: datetime
) -> Result:
    return base.TaskResult(
        task=task,
        id=str(task_id),
        status=Status.READY,
        enqueued_at=enqueued_at,
        started_at=None,
        last_attempted_at=None,
        finished_at=None,
        args=list(args),
        kwargs=dict(kwargs),
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def _read_result(task_id: int) -> Result:
    live = control.live_task(task_id)
    runs = list(TaskRun.objects.filter(task_id=task_id).order_by("id"))
    if runs and runs[-1].final:
        live = None  # It has ended between the two looks.
    elif not live:
        runs = []  # The record of its end has been purged.
    row = live or (runs[-1] if runs else None)
    task_type = row and registry.lookup(row.type)
    if row is None or not isinstance(task_type, DjangoTaskType):
        raise exceptions.TaskResultDoesNotExist(str(task_id))

    row, runs = row.decrypted(), [run.decrypted() for run in runs]
    kwargs = dict(row.data)
    call = (row.headers or {}).get(HEADER) or kwargs.pop(FORMAT_1_KEY, {})
    args, kwargs = task_type.join_call(kwargs, call)
    task = copy(task_type.task)
    as_enqueued = {
        "backend": call.get("backend", task.backend),
        "queue_name": row.queue,
        "priority": row.options.get("priority", 0),
        "run_after": call.get("run_after") and datetime.fromisoformat(call["run_after"]),
    }
    # Not by `using`, which would refuse a queue or a priority that Belfry's own faces have given the task.
    for name, value in as_enqueued.items():
        object.__setattr__(task, name, value)

    attempts = [(run.started_at, run.worker or "") for run in runs if run.started_at]
    is_running = isinstance(live, WorkerTask) and live.lock_token is not None
    if isinstance(live, WorkerTask) and live.lock_time:
        attempts.append((live.lock_time, live.worker or ""))
    result = replace(
        _new_result(task, task_id, args, kwargs, row.create_time),
        status=Status.RUNNING if is_running else Status.READY,
        started_at=attempts[0][0] if attempts else None,
        last_attempted_at=attempts[-1][0] if attempts else None,
        worker_ids=[worker for _, worker in attempts],
        errors=[_error(run) for run in runs if run.status not in (RunStatus.SUCCEEDED, RunStatus.POSTPONED)],
    )
    if live:
        return result
    if runs[-1].status == RunStatus.SUCCEEDED:
        return _succeeded(result, runs[-1].result, runs[-1].finished_at)
    return replace(result, status=Status.FAILED, finished_at=runs[-1].finished_at)


def _encrypted_if_asked(new: NewTask, call: codec.Object) -> NewTask:
    new = context.inheriting(new)
    if new.options.encrypt and "args" in call:  # They would be stored in the header.
        raise InvalidInput(
            f"This call of {new.type} cannot be encrypted, since it does not fit the signature."
        )
    return new


def _succeeded(result: Result, value: Any, finished_at: datetime) -> Result:
    succeeded = replace(result, status=Status.SUCCESSFUL, finished_at=finished_at)
    django_internals.set_return_value(succeeded, value)
    return succeeded


def _error(run: TaskRun) -> base.TaskError:
    """A run's error starts with the name of the exception, unless Belfry itself ended the attempt."""
    named = re.match(r"([\w.]+)(:|$)", run.error, re.MULTILINE)
    path = named[1] if named and f"\n{named[0]}" in run.traceback else "tasks_app.exceptions.TaskFailed"
    return base.TaskError(
        exception_class_path=path if "." in path else f"builtins.{path}", traceback=run.traceback or run.error
    )


def _raised(error: BaseException) -> base.TaskError:
    path = f"{type(error).__module__}.{type(error).__qualname__}"
    return base.TaskError(exception_class_path=path, traceback="".join(format_exception(error)))


def _offer() -> dict[str, Callable[[], registry.TaskType]]:
    # A task of another backend may reach this one by `using(backend=...)`, in some other process.
    packages = (*(config.name for config in apps.get_app_configs()), *conf.IMPORTS.value)
    prefixes = tuple(f"{package}." for package in packages)
    # Another thread may be importing. Making a list of the items can let it run, but a copy is one step.
    homes = [module for name, module in sys.modules.copy().items() if f"{name}.".startswith(prefixes)]
    members = [member for home in homes for member in list(vars(home).values())]
    found = {member.module_path: member for member in members if issubclass(type(member), base.Task)}
    return {name: partial(DjangoTaskType, task) for name, task in (_defined | found).items()}


registry.adopters.append(_offer)
