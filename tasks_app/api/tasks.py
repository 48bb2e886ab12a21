"""`@task`: turning a function into something that can be enqueued."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import update_wrapper
from itertools import groupby
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    NoReturn,
    ParamSpec,
    Self,
    TypeAlias,
    TypeVar,
    Unpack,
    overload,
)

import celery
from django.db import transaction
from msgspec.structs import replace

from tasks_app.api import asynchronous, context
from tasks_app.api.handles import TaskHandle, TaskHandles
from tasks_app.core import registry
from tasks_app.core.annotated import task_type_for
from tasks_app.core.durations import Duration
from tasks_app.core.names import module_name
from tasks_app.core.options import OptionArguments, TaskOptions, checked_label, checked_moment
from tasks_app.engine.database.forking import fork_safe
from tasks_app.engine.enqueueing.enqueue import enqueue, enqueue_many
from tasks_app.engine.tasks.new_tasks import BatchReference, NewTask, batch_owner
from tasks_app.exceptions import InvalidInput

AnyTask: TypeAlias = "Task[..., Any] | celery.Task[..., Any] | HasTask | str"
P = ParamSpec("P")
R = TypeVar("R")

_IN_PLACE_OF_CELERYS = {
    "apply_async": "Write task.using(run_after=..., queue=...).enqueue(...).",
    "delay_on_commit": "Use enqueue, which is part of your transaction.",
    "retry": "Raise tasks_app.Retry.",
    "request": "Use current_task().",
    **dict.fromkeys(("s", "si", "signature"), "Use a workflow or a batch, or declare it with @shared_task."),
}


class HasTask:
    """What is no task itself but can be run as one, as a workflow can."""

    task: "Task[..., Any]"


class Task(Generic[P, R]):
    """A registered function with the options for its next calls. Calling it runs it here and now."""

    def __init__(self, task_type: registry.TaskType, template: NewTask | None = None) -> None:
        self.task_type = task_type
        self.template = template or NewTask(task_type.name, options=task_type.options)
        self.chosen: OptionArguments = {}

    @classmethod
    def named(cls, type: str) -> "Task[..., Any]":
        """Return the task of a type, or raise UnknownTaskType."""
        return Task(registry.require(type))

    @classmethod
    def of(cls, task: AnyTask) -> "Task[..., Any]":
        """Return a task as it is, or the one for a Celery task, a type or a workflow."""
        if isinstance(task, HasTask):
            return task.task
        if isinstance(task, celery.Task | str):
            return cls.named(task if isinstance(task, str) else task.name)
        if not isinstance(task, Task):
            raise InvalidInput(f"Expected a task or its type, not {task!r}. Is @task missing?")
        return task

    @property
    def type(self) -> str:
        return self.task_type.name

    @property
    def options(self) -> TaskOptions:
        return self.template.options

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.task_type.function(*args, **kwargs)
        return result

    def __repr__(self) -> str:
        return f"<Task {self.type}>"

    if not TYPE_CHECKING:  # Or a type checker would accept every attribute.

        def __getattr__(self, name: str) -> NoReturn:
            advice = (
                f" That is Celery's. {_IN_PLACE_OF_CELERYS[name]}" if name in _IN_PLACE_OF_CELERYS else ""
            )
            raise AttributeError(f"A @task has no {name!r}.{advice}", name=name, obj=self)

    def using(
        self,
        *,
        name: str | None = None,
        run_after: datetime | Duration | None = None,
        batch: BatchReference | None = None,
        **options: Unpack[OptionArguments],
    ) -> Self:
        """Return this task with other options, a name for its limits, an earliest time, or a batch."""
        changes: dict[str, Any] = {"options": self.options.replace(**options)}
        self.task_type.check_keys(changes["options"])
        if name is not None:
            changes["name"] = checked_label("name", name)
        if run_after is not None:
            changes["run_after"] = checked_moment("run_after", run_after)
        if batch is not None:
            changes["owner"] = batch_owner(batch)
        changed = self.__class__(self.task_type, replace(self.template, **changes))
        changed.chosen = {**self.chosen, **options}
        return changed

    def enqueue(self, *args: P.args, **kwargs: P.kwargs) -> TaskHandle[R]:
        """Store a call, as part of the caller's transaction if there is one."""
        return self.enqueue_data(self.task_type.name_arguments(args, kwargs))

    delay = enqueue

    async def aenqueue(self, *args: P.args, **kwargs: P.kwargs) -> TaskHandle[R]:
        return await asynchronous.call(self.enqueue, *args, **kwargs)

    adelay = aenqueue

    async def aenqueue_data(self, data: Mapping[str, Any]) -> TaskHandle[R]:
        return await asynchronous.call(self.enqueue_data, data)

    async def aenqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> Sequence[TaskHandle[R]]:
        return await asynchronous.call(self.enqueue_many, calls)

    def enqueue_data(self, data: Mapping[str, Any]) -> TaskHandle[R]:
        """Like `enqueue`, with the arguments as a mapping by name."""
        return TaskHandle(enqueue(self.call_for(data)))

    @fork_safe
    def enqueue_many(self, calls: Iterable[Mapping[str, Any]]) -> Sequence[TaskHandle[R]]:
        """Store one task for each mapping of arguments by name: all of them, or none."""
        if not self.task_type.has_router:
            template = context.inheriting(self.template)
            return TaskHandles(enqueue_many(template, map(self.task_type.encode, calls)))
        ids: list[int] = []
        with transaction.atomic():
            for options, alike in groupby(map(self.call_for, calls), lambda call: call.options):
                ids += enqueue_many(replace(self.template, options=options), (call.data for call in alike))
        return TaskHandles(ids)

    def call_for(self, data: Mapping[str, Any]) -> NewTask:
        """Return what `enqueue_data` would store."""
        call = context.inheriting(replace(self.template, data=self.task_type.encode(data)))
        if not self.task_type.has_router:
            return call
        return replace(call, options=call.options.replace(**self.task_type.route(call.data, self.chosen)))


@overload
def task(function: Callable[P, R], /) -> Task[P, R]: ...
@overload
def task(
    *, type: str | None = None, **options: Unpack[OptionArguments]
) -> Callable[[Callable[P, R]], Task[P, R]]: ...
def task(function: Callable[..., Any] | None = None, /, *, type: str | None = None, **options: Any) -> Any:
    """Register a function as a task. Its type is "module.function" unless `type` gives another."""
    if "name" in options:
        raise InvalidInput(
            "Write @task(type=...) for Celery's name=. A name labels one call: using(name=...)."
        )
    if "run_after" in options:
        raise InvalidInput("run_after belongs to one call: using(run_after=...).")
    checked = TaskOptions().replace(**options)

    def register(function: Callable[P, R]) -> Task[P, R]:
        if not callable(function):
            raise InvalidInput(f"@task takes its options by keyword, as in @task(type={function!r}).")
        task_type = task_type_for(type or f"{module_name(function)}.{function.__name__}", function, checked)
        task_type.declares_rerun = options.get("on_crash") == "rerun"
        task_type.check_keys(checked)
        checked.check_retries(options, task_type.name)
        registered: Task[P, R] = Task(registry.register(task_type))
        update_wrapper(registered, function, updated=())
        return registered

    return register if function is None else register(function)
