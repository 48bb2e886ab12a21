"""What every step has in common. Stored, a step is a call of a task: its type, its data and its options."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import Field, dataclass, field, fields
from datetime import timedelta
from functools import cache, wraps
from hashlib import sha256
from typing import Any, ClassVar, Self, TypedDict, Unpack, get_type_hints

import msgspec

from tasks_app import notifications
from tasks_app.api.tasks import HasTask, Task
from tasks_app.core import codec, registry
from tasks_app.core.conversions import is_plain
from tasks_app.core.durations import to_seconds
from tasks_app.core.masking import masked_text, preview
from tasks_app.core.options import OptionArguments, TaskOptions, checked_label
from tasks_app.core.subclasses import overridden
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import BelfryError, InvalidInput, did_you_mean

Arguments = dict[str, Any]  # Of a task, by name, as JSON values.
ChosenOptions = dict[str, Any]  # Only the task options that were given, and perhaps a `name`.

# The kinds other than `Call`, by their task type.
kinds: dict[str, type["Step"]] = {}


class StoredStep(TypedDict):
    type: str
    data: Arguments
    options: ChosenOptions


class StepFailed(BelfryError):
    """Raise this in a step to fail it with a message that stands alone."""


@dataclass(frozen=True)
class Step:
    """To add a kind, write a frozen dataclass with JSON fields and a `run` method:

    @dataclass(frozen=True)
    class Ping(Step, type="shop.ping"):
        url: str

        def run(self): ...

    Check values in `__post_init__`, calling this class's too, and raise InvalidInput.
    """

    task_type: ClassVar[str]
    only_waits: ClassVar[bool] = False
    # Whether the step can do whatever the service can, so that writing one takes a permission of its own.
    privileged: ClassVar[bool] = False

    timeout: float | None = field(default=None, kw_only=True)
    options: ChosenOptions = field(default_factory=dict, kw_only=True)

    def __init_subclass__(cls, type: str | None = None) -> None:
        if "describe" in vars(cls):
            cls.describe = _masked_line(cls.describe)  # type: ignore[method-assign, assignment]
        if type is not None:
            cls.task_type = type
            kinds[type] = cls
            registry.register(_StepType(cls))
            notifications.describer(notifications.type_scope(type))(_subjects)

    def __post_init__(self) -> None:
        timeout: object = self.timeout
        if isinstance(timeout, timedelta | str):
            vars(self)["timeout"] = to_seconds("The timeout", timeout)
        for name, kind in self._field_types().items():
            value = getattr(self, name)
            try:
                vars(self)[name] = msgspec.convert(
                    os.fspath(value) if isinstance(value, os.PathLike) else value, kind
                )
            except msgspec.ValidationError as error:
                raise InvalidInput(
                    f"The {name} of a {type(self).__name__} step is not valid: {error}."
                ) from None

    def check(self) -> None:
        """Raise InvalidInput if the step does not fit this project. Called on writing, not on reading."""

    def check_code(self) -> None:
        """Raise InvalidInput if the step names code that this worker lacks. It is then left to others."""

    def run(self) -> Any:
        """Do the work, in a worker. Raise to fail. `current_task()` takes `output` and `exit_code`."""
        raise InvalidInput(f"The step kind {type(self).__name__} has no `run` method.")

    def describe(self) -> str:
        """Say what the step does, for lists and mail. What a kind returns is masked and cut to one line."""
        stored = self.to_json()
        return f"{stored['type']} {preview(codec.encode(stored['data']))}".removesuffix(" {}")

    def using(self, *, name: str | None = None, **options: Unpack[OptionArguments]) -> Self:
        """Return this step with other task options, or with a name under which it shares a limit."""
        merged = checked_options({**self._all_options(), **options, **({"name": name} if name else {})})
        step = copy(self)
        # A timeout of None stays among the options, where it lifts that of the job or the task.
        vars(step).update(timeout=merged.pop("timeout") if merged.get("timeout") else None, options=merged)
        return step

    def as_task(self) -> Task[..., Any]:
        """Return the step's task with the step's options. Give `data` to its `enqueue_data`."""
        return Task.named(self._stored_type()).using(**self._all_options())

    @property
    def data(self) -> Arguments:
        values = {own.name: getattr(self, own.name) for own in self.own_fields()}
        try:
            data: Arguments = codec.decode(msgspec.json.encode(values))
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"The step {type(self).__name__} cannot be stored as JSON: {error}.") from None
        return data

    @classmethod
    def own_fields(cls) -> list[Field[Any]]:
        """The fields that the kind adds, which are its task's data."""
        return [own for own in fields(cls) if own.name not in ("timeout", "options")]

    def to_json(self) -> StoredStep:
        options = checked_options(self._all_options())
        return {"type": self._stored_type(), "data": self.data, "options": options}

    @staticmethod
    def from_json(stored: object) -> "Step":
        try:
            parts = msgspec.convert(stored, _GivenStep)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"This is not a step: {error}.") from None
        registry.discover()
        kind = kinds.get(parts.type)
        step = kind.from_data(parts.data) if kind else Call(parts.type, **parts.data)
        return step.using(**parts.options)

    @classmethod
    def from_data(cls, data: Mapping[str, Any]) -> Self:
        known = [own.name for own in cls.own_fields()]
        if unknown := data.keys() - known:
            name = min(unknown)
            raise InvalidInput(f"The step {cls.__name__} has no field {name!r}.{did_you_mean(name, known)}")
        try:
            return msgspec.convert(data, cls)
        except msgspec.ValidationError as error:
            if isinstance(error.__cause__, InvalidInput):
                raise error.__cause__ from None
            raise InvalidInput(f"The step {cls.__name__} is not valid: {str(error).rstrip('.')}.") from None

    @classmethod
    @cache
    def _field_types(cls) -> dict[str, type]:
        hints = get_type_hints(cls, include_extras=True)
        return {own.name: hints[own.name] for own in cls.own_fields()}

    def _stored_type(self) -> str:
        own = type(self)
        stored = Call if isinstance(self, Call) else kinds.get(getattr(self, "task_type", ""), Step)
        if stored is Step or (own is not stored and "task_type" not in vars(own) and overridden(own, stored)):
            raise InvalidInput(
                f"A worker would not find the methods of {own.__name__}. "
                f'Make it a kind of its own: class {own.__name__}(..., type="app.name").'
            )
        return self.task_type

    def _all_options(self) -> ChosenOptions:
        return self.options if self.timeout is None else {**self.options, "timeout": self.timeout}


def one_line(text: str, length: int = 256) -> str:
    """Line breaks stay visible: joined by a space, `cd /tmp` and `ls` would read as one command."""
    line = " ↵ ".join(" ".join(words) for each in text.splitlines() if (words := each.split()))
    return line if len(line) <= length else line[:length] + "…"


def _masked_line(describe: Callable[[Step], str]) -> Callable[[Step], str]:
    @wraps(describe)
    def fitted(step: Step) -> str:
        return one_line(masked_text(describe(step), msgspec.json.encode(step.data).decode()))

    return fitted


class _GivenStep(msgspec.Struct, forbid_unknown_fields=True):
    type: str
    data: Arguments = {}
    options: ChosenOptions = {}


class Call(Step):
    """A call of a task, a task type or a workflow, with its arguments by name."""

    def __init__(self, task: Task[..., Any] | HasTask | str, /, **arguments: Any) -> None:
        if isinstance(task, HasTask):
            task = task.task
        if not isinstance(task, Task | str):
            # Celery's tasks go by their name.
            if not isinstance(getattr(task, "name", None), str):
                raise InvalidInput(f"jobs.Call needs a task or its type, not {task!r}. Is @task missing?")
            task = task.name
        task_type = task if isinstance(task, str) else task.type
        if not is_plain(arguments) and (known := registry.lookup(task_type)):
            arguments = dict(known.stored_arguments(arguments))
        vars(self).update(task_type=task_type, arguments=arguments)
        vars(self).update(timeout=None, options={})
        if isinstance(task, Task):
            if task.template.run_after is not None:
                raise InvalidInput("A step has no run_after: it starts when the step before it has ended.")
            vars(self).update(vars(self.using(name=task.template.name, **task.chosen)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"<Call {self.describe()}>"

    @property
    def data(self) -> Arguments:
        arguments: Arguments = vars(self)["arguments"]
        return arguments


def is_privileged(task_type: str) -> bool:
    """Whether a task of this type is a privileged step, by whichever way it is enqueued."""
    registry.discover()
    return task_type in kinds and kinds[task_type].privileged


def checked_options(options: Mapping[str, object]) -> ChosenOptions:
    """Return task options, which may include a `name`, in the form in which they are stored."""
    given = dict(options)
    name = {"name": checked_label("name", given.pop("name"))} if "name" in given else {}
    checked = TaskOptions().replace(**given)
    return {
        option: codec.decode(msgspec.json.encode(getattr(checked, option))) for option in sorted(given)
    } | name


def description(task: ClaimedTask) -> str:
    """A task in the words of its kind of step, if it has one."""
    try:
        return kinds[task.type].from_data(codec.decode(task.data)).describe()
    except Exception:  # A plain call, or a step so damaged that this is why it failed.
        return ""


def _subjects(endings: list[Outcome]) -> dict[int, notifications.Subject]:
    """Outside a job, each command is a subject, since the success of one says nothing about another."""
    subjects = {}
    for task in (ending.task for ending in endings):
        key = sha256(preview(task.data, sys.maxsize).encode()).hexdigest()[:16]
        line = description(task)
        subjects[task.id] = notifications.Subject(key, one_line(line, 80) or task.type, line)
    return subjects


class _StepType(registry.TaskType):
    def __init__(self, kind: type[Step]) -> None:
        def run(**data: Any) -> Any:
            return kind.from_data(data).run()

        self._kind = kind
        self.only_waits = kind.only_waits
        super().__init__(kind.task_type, run, TaskOptions(on_crash="fail"))

    @property
    def origin(self) -> str:
        return f"{self._kind.__qualname__} in {inspect.getfile(self._kind)}"

    def encode(self, data: Any) -> str:
        encoded = super().encode(data)
        self.check_stored(data)
        return encoded

    def check_stored(self, data: codec.Object) -> None:
        self._kind.from_data(data).check()

    def misfit(self, data: codec.Object, task: registry.StoredCall) -> str | None:
        """Newer code may have given the kind another field, or may have what the step names."""
        try:
            self._kind.from_data(data).check_code()
        except BelfryError as error:
            return str(error)
        return None
