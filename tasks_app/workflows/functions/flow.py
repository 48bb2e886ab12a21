"""What a workflow's function is given as its first argument."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any, Literal, ParamSpec, TypeVar, overload

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections

from tasks_app.api.tasks import AnyTask, Task
from tasks_app.core import django_internals
from tasks_app.core.durations import Duration
from tasks_app.core.options import TaskOptions, checked_label
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.workflows.flow import require_encrypted_run
from tasks_app.workflows.functions import attempts, identity, waits
from tasks_app.workflows.functions.replay import Replay, Unwind
from tasks_app.workflows.recorded import EVENT_PREFIX, Kind, Record, Status
from tasks_app.workflows.steps import Step

P = ParamSpec("P")
R = TypeVar("R")
OnDeadline = Literal["fail", "continue"]

# The options that mean something for a function which runs here and now.
STEP_OPTIONS = frozenset({"attempts", "retry_on", "backoff", "max_backoff", "timeout", "atomic", "on_crash"})


class _Facts:
    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._busy = threading.Lock()

    @property
    def id(self) -> str:
        return self._replay.document.id

    @property
    def meta(self) -> Mapping[str, Any]:
        return self._replay.document.meta

    def progress(self, done: float, total: float | None = None) -> None:
        """Say how far the run has got."""
        self._replay.progress(done, total)

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Calls are matched by their order, which must be the same in every pass."""
        if self._replay.is_unwinding:
            raise Unwind  # It comes from a `finally`, or from a handler that has caught the unwinding.
        if not self._busy.acquire(blocking=False):
            raise WrongState(
                "A flow takes one call at a time, and none from inside a step. "
                "Use flow.map to work in parallel."
            )
        try:
            yield
        except BaseException as error:
            # The task is being stopped, as for a timeout or a cancel, and the function will run again or not.
            self._replay.is_unwinding |= not isinstance(error, Exception)
            raise
        finally:
            self._busy.release()


class FunctionFlow(_Facts):
    """Each call is recorded. When the function runs again, it returns or raises the same at once."""

    def __init__(self, replay: Replay) -> None:
        super().__init__(replay)
        self._thread = threading.get_ident()
        self._depth = _transaction_depth()

    @overload
    def run(self, step: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    def run(self, step: Step, /, *args: Any, **kwargs: Any) -> Any: ...
    def run(self, step: Step | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function here and now, unless its result is on record. Raise CallFailed if it fails."""
        with self._call() as replay:
            step = step if isinstance(step, Step) else Step(step)
            digest = identity.of_arguments(args, kwargs)
            record = replay.record_for(step.name, Kind.RUN, digest, step.earlier_names)
            result = _answer(replay, record, step, _options(replay.defaults, step), args, kwargs)
            if replay.undoing and record.has_undo:
                replay.undos.append(partial(_undo, replay, record, step, result, args, kwargs))
            return result

    def call(self, task: AnyTask, /, *args: Any, **kwargs: Any) -> Any:
        """Run a task or a workflow under its own options, and return its result. No worker is held."""
        with self._call():
            task = Task.of(task)
            return self._children(Kind.CALL, task, [task.task_type.name_arguments(args, kwargs)])

    def map(self, task: AnyTask, calls: Iterable[Mapping[str, Any]]) -> list[Any]:
        """Like `call`, side by side for each mapping of arguments. Return the results in order."""
        with self._call():
            if not isinstance(calls, Iterable) or isinstance(calls, Mapping | str):
                raise InvalidInput(f"flow.map takes a list of mappings, not {type(calls).__name__}.")
            results: list[Any] = self._children(Kind.MAP, Task.of(task), list(calls))
            return results

    def wait_for(
        self,
        event: str,
        *,
        deadline: datetime | Duration | None = None,
        on_deadline: OnDeadline = "fail",
        event_id: str | None = None,
    ) -> Any:
        """Return the event's data. At the deadline, raise CallFailed or return None. No worker is held."""
        with self._call() as replay:
            if on_deadline not in ("fail", "continue"):
                raise InvalidInput(f"on_deadline is 'fail' or 'continue', not {on_deadline!r}.")
            record = replay.record_for(EVENT_PREFIX + checked_label("event", event), Kind.EVENT)
            if not replay.is_settled(record):
                deadline = waits.deadline_for(record, deadline)
                # The run goes on at the deadline either way, so that the function can catch the failure.
                wait: dict[str, Any] = {"deadline": deadline, "on_deadline": "continue", "event_id": event_id}
                waits.park(replay, record, partial(replay.document.wait_for, event, **wait), on_deadline)
            return replay.answer(record)

    def sleep(self, duration: Duration | datetime) -> None:
        """Go on after so long, or at that time. No worker is held."""
        with self._call() as replay:
            if not replay.is_settled(record := replay.record_for("sleep", Kind.SLEEP)):
                waits.park(replay, record, partial(replay.document.sleep, duration))

    def _children(self, kind: str, task: Task[..., Any], calls: list[Mapping[str, Any]]) -> Any:
        replay = self._replay
        record = replay.record_for(task.type, kind, identity.of_arguments(calls))
        if not replay.is_settled(record):
            if calls:
                waits.park(replay, record, partial(replay.document.map, task, calls))
            record.result = "[]"
            replay.save(record, Status.SUCCEEDED)
        answer: Any = replay.answer(record)
        load = task.task_type.result_in
        return load(answer) if kind == Kind.CALL else [*map(load, answer or ())]

    @contextmanager
    def _call(self) -> Iterator[Replay]:
        with self._alone():
            if threading.get_ident() != self._thread:
                raise WrongState("A flow takes calls from one thread. Use flow.map to work in parallel.")
            if _transaction_depth() != self._depth:
                raise WrongState(
                    "A call on the flow cannot be part of your transaction, whose rollback would leave it on "
                    "record. Put the transaction into a step, or write Step(function, atomic=True)."
                )
            yield self._replay


class AsyncFunctionFlow(_Facts):
    """The same for an `async def`. Each call is made on the thread of the function's task."""

    def __init__(self, flow: FunctionFlow) -> None:
        super().__init__(flow._replay)  # noqa: SLF001
        self._flow = flow

    @overload
    async def run(self, step: Callable[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> R: ...
    @overload
    async def run(self, step: Step | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any: ...
    async def run(self, step: Step | Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return await self._on_thread(partial(self._flow.run, step, *args, **kwargs))

    async def call(self, task: AnyTask, /, *args: Any, **kwargs: Any) -> Any:
        return await self._on_thread(partial(self._flow.call, task, *args, **kwargs))

    async def map(self, task: AnyTask, calls: Iterable[Mapping[str, Any]]) -> list[Any]:
        return await self._on_thread(partial(self._flow.map, task, calls))

    async def wait_for(
        self,
        event: str,
        *,
        deadline: datetime | Duration | None = None,
        on_deadline: OnDeadline = "fail",
        event_id: str | None = None,
    ) -> Any:
        wait = partial(
            self._flow.wait_for, event, deadline=deadline, on_deadline=on_deadline, event_id=event_id
        )
        return await self._on_thread(wait)

    async def sleep(self, duration: Duration | datetime) -> None:
        await self._on_thread(partial(self._flow.sleep, duration))

    async def _on_thread(self, call: Callable[[], R]) -> R:
        # The thread would take calls that come at once one by one, in an order that nobody can repeat.
        with self._alone():
            return await sync_to_async(call)()


def _answer(
    replay: Replay, record: Record, step: Step, options: TaskOptions, args: Any, kwargs: Mapping[str, Any]
) -> Any:
    if isinstance(function := step.action, str):
        raise InvalidInput(f"flow.run takes a function, not the command {function!r}.")
    call = attempts.Call(function, args, kwargs)
    if not replay.is_settled(record):
        record.has_undo = step.undo is not None and record.kind == Kind.RUN
        attempts.carry_out(replay, record, options, call)
    stored = replay.answer(record)
    return None if record.kind == Kind.UNDO else call.result_in(stored)


def _undo(
    replay: Replay, done: Record, step: Step, result: object, args: Any, kwargs: Mapping[str, Any]
) -> str:
    """It gets the arguments of its step, and that step's `result` if it has such a parameter."""
    if step.undo is None or isinstance(step.undo.action, str):
        replay.fail(f"The step {step.name!r} has no undo any more.")
    if "result" in inspect.signature(step.undo.action).parameters:
        kwargs = {**kwargs, "result": result}
    name = f"undo {done.name}"
    record = replay.records.setdefault((name, done.number), Record(name, done.number, Kind.UNDO, ""))
    _answer(replay, record, step.undo, _options(_options(replay.defaults, step), step.undo), args, kwargs)
    return done.name


def _options(defaults: TaskOptions, step: Step) -> TaskOptions:
    if not step.options:
        return defaults
    if step.options.get("encrypt"):
        require_encrypted_run(f"The step {step.name!r}")
    if unfit := step.own_options - STEP_OPTIONS - {"encrypt"}:
        raise InvalidInput(
            f"flow.run runs the step {step.name!r} here and now, so it takes no {min(unfit)!r}. "
            "Make it a task, and use flow.call."
        )
    return defaults.replace(**{name: step.options[name] for name in step.options.keys() & STEP_OPTIONS})


def _transaction_depth() -> int:
    return django_internals.atomic_depth(connections[DEFAULT_DB_ALIAS])
