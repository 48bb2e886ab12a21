"""Which function a task type stands for. Only what is registered here can run from a payload."""

import inspect
from collections.abc import Callable, KeysView, Mapping, Sequence
from datetime import timedelta
from functools import cache, lru_cache
from importlib import import_module
from inspect import Parameter
from typing import Any, Protocol

from django.utils.module_loading import autodiscover_modules

from tasks_app import conf
from tasks_app.core import codec, features
from tasks_app.core.options import TaskOptions, checked_label
from tasks_app.exceptions import InvalidInput, UnknownTaskType, did_you_mean


class StoredCall(Protocol):
    """What a task's type may need to know of a claimed task, beside its arguments."""

    stored_headers: str | None

    @property
    def headers(self) -> codec.Object: ...


class TaskType:
    """A registered function. Its calls are stored as a JSON object of arguments by name."""

    declares_rerun = False
    only_waits = False  # For another program, so it may share a process with any task.
    has_router = False  # Whether `route` can make a difference.
    runs_in_celerys_tracer = False
    interval: timedelta | None = None  # The least time from one start to the next, over all workers.

    def __init__(self, name: str, function: Callable[..., Any], options: TaskOptions) -> None:
        self.name = checked_label("task type", name)
        self.function = function
        self.options = options.as_declared()
        self.is_coroutine = inspect.iscoroutinefunction(function)
        self.signature = inspect.signature(function)
        # A decorator may add or remove arguments, so that a call works although it does not bind.
        self.signature_may_mislead = hasattr(function, "__wrapped__")
        parameters = self.signature.parameters.values()
        named = [p for p in parameters if p.kind is not Parameter.VAR_KEYWORD]
        self._allowed = frozenset(p.name for p in named)
        self._required = frozenset(
            p.name for p in named if p.default is Parameter.empty and p.kind is not Parameter.VAR_POSITIONAL
        )
        self._defaults = {p.name: p.default for p in named if p.default is not Parameter.empty}
        self._takes_any_name = len(named) < len(parameters)
        self._positional = [p for p in named if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        self._rest = next((p.name for p in named if p.kind is Parameter.VAR_POSITIONAL), None)
        self._needs_positions = bool(self._rest) or any(p.kind is Parameter.POSITIONAL_ONLY for p in named)

    @property
    def origin(self) -> str:
        """Where the function was written, the same whether its file is imported or run as a script."""
        function = inspect.unwrap(self.function)
        return f"{function.__qualname__} in {inspect.getfile(function)}"

    @property
    def is_safe_to_repeat(self) -> bool:
        """Whether that is known, and not merely assumed as it is for a plain task."""
        return self.options.atomic or self.declares_rerun

    @property
    def default_timeout(self) -> float | None:
        """What this worker allows a task of the type that was enqueued without a timeout."""
        return None

    def name_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> codec.Object:
        """Return a call's arguments by name. Those of `*args` become a list under that name."""
        data = {parameter.name: value for parameter, value in zip(self._positional, args, strict=False)}
        if surplus := list(args[len(data) :]):
            if self._rest is None:
                raise self._misfit(f"takes at most {len(data)} arguments by position, not {len(args)}.")
            data[self._rest] = surplus
        if twice := data.keys() & kwargs.keys():
            raise self._misfit(f"got the argument {min(twice)!r} twice.")
        return {**data, **kwargs}

    def split_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[codec.Object, codec.Object]:
        """Return the arguments by name, and a header from which `join_call` restores the very same call.

        A decorator can make a function take what its signature does not show, so no call is refused. The
        header notes whether the call binds here, unless `misfit_of_split_call` would assume so anyway.
        """
        binds = _binding_error(self, len(args), *kwargs) is None
        note = {"binds": binds} if binds == self.signature_may_mislead else {}
        try:
            data = self.name_arguments(args, kwargs)
        except InvalidInput:
            return dict(kwargs), {"args": list(args), **note}
        names = [parameter.name for parameter in self._positional[: len(args)]]
        return data, {"positional": names, **({"rest": self._rest} if len(args) > len(names) else {}), **note}

    def join_call(self, data: codec.Object, header: codec.Object) -> tuple[list[Any], codec.Object]:
        """A parameter may have been renamed since. Its argument keeps its position."""
        if "args" in header:
            return header["args"], data
        if "positional" not in header or not data.keys() >= {*header["positional"]}:
            return self.place_arguments(data)
        args = [data.pop(name) for name in header["positional"]]
        return args + data.pop(header["rest"], []) if "rest" in header else args, data

    def misfit(self, data: codec.Object, task: StoredCall) -> str | None:
        """Say why this code cannot take a stored call, as when newer code has made it. None if it can.

        A worker asks before each attempt, and leaves a call that does not fit to the other workers.
        """
        try:
            self.check_names(data.keys())
        except InvalidInput as error:
            return str(error)
        return None

    def misfit_of_split_call(self, data: codec.Object, header: codec.Object) -> str | None:
        """Only a call that bound for its caller shows two versions. Any other works, or fails, on both."""
        if not header.get("binds", not self.signature_may_mislead):
            return None
        args, kwargs = self.join_call(dict(data), header)
        return _binding_error(self, len(args), *kwargs)

    def encode(self, data: Any) -> str:
        """Return arguments by name as JSON, if they fit the function."""
        if not isinstance(data, dict):
            if not isinstance(data, Mapping):
                raise self._misfit(f"needs a mapping of arguments by name, not {type(data).__name__}.")
            data = dict(data)
        self.check_names(data.keys())
        return codec.encode(data)

    def check_stored(self, data: codec.Object) -> None:
        """Raise InvalidInput if the function has changed so that a stored call no longer fits it."""
        self.check_names(data.keys())

    def check_names(self, names: KeysView[str]) -> None:
        if not (self._takes_any_name or names <= self._allowed):
            unknown = str(next(name for name in names if name not in self._allowed))
            raise self._misfit(f"has no argument {unknown!r}.{did_you_mean(unknown, self._allowed)}")
        if not names >= self._required:
            raise self._misfit(f"needs the argument {min(self._required - names)!r}.")

    def arguments_in(self, data: codec.Object) -> codec.Object:
        """Return a stored call's arguments by name, with the values that the function will get."""
        return data

    def stored_arguments(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return arguments by name, with those that an annotation converts as JSON values."""
        return data

    def result_in(self, stored: Any) -> Any:
        return stored

    def check_keys(self, options: TaskOptions) -> None:
        options.check_keys(None if self._takes_any_name else self._allowed, self.name)

    def key_arguments(self, data: codec.Object) -> codec.Object:
        """Return what a stored call's keys are made from. Leaving a default out changes no key."""
        return self._defaults | self.arguments_in(data)

    def route(self, data: str, chosen: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the options that were chosen for an encoded call, and any that its arguments decide."""
        return chosen

    def without_expiry(self, headers: codec.Object) -> codec.Object:
        """Return a task's headers without any time by which it must start."""
        return headers

    def call(self, data: codec.Object) -> Any:
        if not self._needs_positions:
            return self.function(**data)
        args, kwargs = self.place_arguments(data)
        return self.function(*args, **kwargs)

    def place_arguments(self, data: codec.Object) -> tuple[list[Any], codec.Object]:
        """Undo `name_arguments`, as far as the function needs positions."""
        if not self._needs_positions:
            return [], data
        given = [p for p in self._positional if p.name in data or p.default is not Parameter.empty]
        args = [data.pop(p.name, p.default) for p in given]
        rest = data.pop(self._rest, []) if self._rest else []
        return [*args, *rest], data

    def _misfit(self, complaint: str) -> InvalidInput:
        return InvalidInput(f"{self.name}({', '.join(self.signature.parameters)}) {complaint}")


@lru_cache(maxsize=4096)
def _binding_error(task_type: TaskType, by_position: int, *by_name: str) -> str | None:
    """Binding takes microseconds, and most calls of a type have one of a few shapes."""
    try:
        task_type.signature.bind(*[None] * by_position, **dict.fromkeys(by_name))
    except TypeError as error:
        return f"{task_type.name}({', '.join(task_type.signature.parameters)}): {error}."
    return None


_types: dict[str, TaskType] = {}

# Each adopter offers the tasks of another system, such as Celery's own: it returns them by type.
adopters: list[Callable[[], Mapping[str, Callable[[], TaskType]]]] = []


def register(task_type: TaskType) -> TaskType:
    earlier = _types.get(task_type.name)
    if earlier and earlier.origin != task_type.origin:
        raise InvalidInput(f"The task type {task_type.name!r} already belongs to {earlier.origin}.")
    _types[task_type.name] = task_type
    return task_type


def discover() -> None:
    """Import every module that defines tasks, Belfry's own too."""
    features.load()
    _import_the_projects_tasks()


@cache
def _import_the_projects_tasks() -> None:
    """Each app's `tasks`, and SCHEDULER_IMPORTS."""
    autodiscover_modules("tasks")
    for module in conf.IMPORTS.value:
        try:
            import_module(module)
        except ImportError as error:
            raise conf.InvalidSetting(f"SCHEDULER_IMPORTS names {module!r}, but: {error}.") from error


def lookup(name: str) -> TaskType | None:
    if known := _types.get(name):
        return known
    _import_the_projects_tasks()
    if known := _find(name):
        return known
    features.load()
    return _find(name)


def _find(name: str) -> TaskType | None:
    if name not in _types:
        for adopter in adopters:
            if adopt := adopter().get(name):
                return _types.setdefault(name, adopt())
    return _types.get(name)


def require(name: str) -> TaskType:
    if task_type := lookup(name):
        return task_type
    known = names()
    same_function = [other for other in known if other.endswith(f".{name}")]
    hint = f" Did you mean {same_function[0]!r}?" if same_function else did_you_mean(name, known)
    hint = hint or " Define it with @task in an app's tasks.py, or in a module named in SCHEDULER_IMPORTS."
    raise UnknownTaskType(f"There is no task type {name!r}.{hint}")


def names() -> list[str]:
    discover()
    known = {*_types, *(name for adopter in adopters for name in adopter())}
    return sorted(name for name in known if not name.startswith("celery."))  # Only its canvases call those.
