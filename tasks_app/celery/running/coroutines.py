"""Celery tasks that are written as `async def`.

Celery's tracer is synchronous: it runs the signals and hooks, calls the task, and stores the result. So the
task's function is wrapped, and waits there until its coroutine has ended on an event loop. A stored call
waits by suspending a greenlet, so hundreds of tracers share a few threads. Any other call blocks its thread.

The tracer never runs on the event loop, since hooks, receivers and result backends may use the ORM or block.
"""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial, wraps
from types import CoroutineType
from typing import Any

from asgiref.sync import async_to_sync
from celery import Task, exceptions
from django.db import connections
from greenlet import getcurrent, greenlet
from kombu.utils.compat import detect_environment

from tasks_app.api import context
from tasks_app.core import celery_internals, django_internals
from tasks_app.core.event_loops import is_on_event_loop
from tasks_app.exceptions import Fail

HOOKS = ("before_start", "on_success", "on_retry", "on_failure", "after_return")

AnyCoroutine = Coroutine[Any, Any, Any]

# A worker sets this to what runs a coroutine on the process's event loop, while the calling thread waits.
await_on_event_loop: Callable[[AnyCoroutine], Any] | None = None

_error_to_retry: ContextVar[Exception | None] = ContextVar("error_to_retry", default=None)


class SoftTimeLimitExceeded(exceptions.SoftTimeLimitExceeded, asyncio.CancelledError):
    """It is a cancel too, so that a task group or a client through which it passes cleans up."""


def is_async(task: Any) -> bool:
    """Whether what the tracer calls is `async def`. A synchronous layer around one may run its own loop."""
    kind = task.__class__
    return inspect.iscoroutinefunction(inspect.unwrap(_entry_of(kind), stop=_is_not_ours))


def is_awaited_by_own_call(task: Any) -> bool:
    return not _is_not_ours(task.__class__.__call__)


def build_tracer(build: Callable[..., Any], name: str, task: Any, *args: Any, **kwargs: Any) -> Any:
    prepare(task)
    return build(name, task, *args, **kwargs)


def prepare(task: Any) -> None:
    """Have the tracer await the task and its hooks, if they are async. A direct call gives a coroutine."""
    kind = task.__class__
    for name in HOOKS:
        if inspect.iscoroutinefunction(hook := getattr(task, name, None)):
            celery_internals.let_coroutines_see_requests(task)
            setattr(task, name, _awaiting_hook(hook))
    if not (_has_coroutine(task.run) or _has_coroutine(kind.__call__)):
        return
    celery_internals.let_coroutines_see_requests(task)
    if not vars(getattr(task.run, "__func__", task.run)).get("is_prepared"):
        run = _with_autoretry(task, task.run)
        task.run = run if _has_own_call(kind) else _awaiting(run, task)
        task.run.is_prepared = True
    if _has_own_call(kind) and not getattr(kind.__call__, "awaits", None):
        kind.__call__ = _awaiting(kind.__call__)


def _has_own_call(kind: Any) -> bool:
    return kind.__call__ is not Task.__call__


def _entry_of(kind: Any) -> Any:
    return kind.__call__ if _has_own_call(kind) else kind.run


def _is_not_ours(function: Any) -> bool:
    """`wraps` copies the mark to the wrappers that monitoring libraries put around ours."""
    return not getattr(function, "awaits", False)


def _has_coroutine(function: Any) -> bool:
    return inspect.iscoroutinefunction(inspect.unwrap(function, stop=inspect.iscoroutinefunction))


def _awaiting(function: Callable[..., Any], task: Any = None) -> Callable[..., Any]:
    """Without a `task`, the function is a method, and gets it as its first argument."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if not isinstance(result, CoroutineType):
            return result
        request = (task or args[0]).request
        if request.called_directly or request.get("is_awaited"):  # The latter: the task calls itself.
            return result
        request.is_awaited = True
        return wait(result)

    vars(call)["awaits"] = True
    return call


def _awaiting_hook(hook: Callable[..., AnyCoroutine]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return wait(hook(*args, **kwargs))

    return call


def _with_autoretry(task: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """`autoretry_for` wraps the making of the coroutine, which cannot fail. It gets the error later."""
    has_autoretry = celery_internals.wrap_within_autoretry(task, _raising_error_to_retry)

    async def retrying(coroutine: AnyCoroutine, again: Callable[[], Any]) -> Any:
        try:
            return await coroutine
        except Exception as error:
            token = _error_to_retry.set(error)
            try:
                return again()
            finally:
                _error_to_retry.reset(token)

    @wraps(run)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        if has_autoretry and isinstance(result, CoroutineType):
            return retrying(result, partial(run, *args, **kwargs))
        return result

    return call


def _raising_error_to_retry(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if (error := _error_to_retry.get()) is not None:
            raise error
        return function(*args, **kwargs)

    return call


def wait(coroutine: AnyCoroutine) -> Any:
    """From within the tracer, return what a coroutine of its task returns."""
    body = _Body(coroutine)
    if isinstance(here := getcurrent(), Tracing):
        return here.suspend_for(body)
    if detect_environment() != "default":
        coroutine.close()
        raise Fail(
            "An `async def` task cannot run under gevent or eventlet. Send it to a worker with another pool."
        )

    async def run() -> Any:
        return await body

    try:
        if is_on_event_loop():  # An eager call from async code. Like any other, it blocks its caller.
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(copy_context().run, _on_new_loop, run).result()
        return await_on_event_loop(run()) if await_on_event_loop else async_to_sync(run)()
    except asyncio.CancelledError as error:  # It is no `Exception`, and would end the pool's process.
        raise RuntimeError("The task's coroutine was cancelled.") from error


def _on_new_loop(run: Callable[[], AnyCoroutine]) -> Any:
    try:
        return async_to_sync(run)()
    finally:
        connections.close_all()


class _Body:
    """A task's coroutine, which sees its tracer's request.

    A cancel whose message is a SoftTimeLimitExceeded raises that where the coroutine waits.
    """

    def __init__(self, coroutine: AnyCoroutine) -> None:
        self.coroutine = coroutine
        self._tracer = celery_internals.stack_key()

    def __await__(self) -> Generator[Any, None, Any]:
        token = celery_internals.borrowed_stack_key.set(borrowed := [self._tracer])
        django_internals.adopt_locals()
        error: BaseException | None = None
        try:
            while True:
                awaited = self.coroutine.send(None) if error is None else self.coroutine.throw(error)
                try:
                    error = None
                    yield awaited
                except BaseException as thrown:
                    error = thrown
                    if _is_soft_limit(thrown) and (task := asyncio.current_task()):
                        task.uncancel()  # The task may go on, to clean up.
                        error = SoftTimeLimitExceeded()
        except StopIteration as end:
            return end.value
        except asyncio.CancelledError as cancel:
            if isinstance(cancel, SoftTimeLimitExceeded):
                raise exceptions.SoftTimeLimitExceeded().with_traceback(cancel.__traceback__) from None
            raise
        finally:
            # An asyncio task that outlives this one would see the request of the thread's next call.
            borrowed[0] = object()
            with suppress(ValueError):  # The garbage collector closes it, in another context.
                celery_internals.borrowed_stack_key.reset(token)


def _is_soft_limit(error: BaseException) -> bool:
    return isinstance(error, asyncio.CancelledError) and any(
        isinstance(message, exceptions.SoftTimeLimitExceeded) for message in error.args
    )


class Tracing(greenlet):
    """One stored call's tracer. It runs in steps, on the thread of the task's `sync_to_async` calls."""

    soft_limit: tuple[float, Callable[[], None]] | None = None

    def suspend_for(self, body: _Body) -> Any:
        try:
            return self.parent.switch(body)  # type: ignore[union-attr]
        finally:
            django_internals.adopt_locals()


async def run(trace: Callable[[], Any]) -> Any:
    """Run a stored call's tracer, and await each coroutine that it waits for."""
    # The tracer and its coroutine take turns in one context, so each sees the variables that the other sets.
    shared_context, tracing = getcurrent().gr_context, None

    def in_context() -> Any:
        django_internals.adopt_locals()
        return trace()

    def begin() -> Any:
        nonlocal tracing
        tracing = Tracing(in_context)  # A greenlet belongs to the thread that makes it.
        tracing.gr_context = shared_context
        return tracing.switch()

    step: Callable[[], Any] = begin
    while True:
        context.sync_thread.get().start(step, outcome := _StepOutcome())
        cancel = None
        try:
            await outcome.over
        except asyncio.CancelledError as error:
            cancel = error
        if not isinstance(body := outcome.result(), _Body):
            django_internals.adopt_locals()
            return body
        assert tracing is not None
        try:
            if cancel:
                body.coroutine.close()
                raise cancel
            step = partial(tracing.switch, await (_limited(body, tracing) if tracing.soft_limit else body))
        except BaseException as error:
            # Celery clears the frames of a traceback. With ours among them, that would end this coroutine.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            step = partial(tracing.throw, type(error), error, error.__traceback__)


async def _limited(body: _Body, tracing: Tracing) -> Any:
    task, limit = asyncio.current_task(), tracing.soft_limit
    assert task is not None
    assert limit is not None
    seconds, on_timeout = limit

    def interrupt() -> None:
        tracing.soft_limit = None
        task.cancel(exceptions.SoftTimeLimitExceeded())
        on_timeout()

    timer = task.get_loop().call_later(seconds, interrupt)
    try:
        return await body
    finally:
        timer.cancel()


class _Uncancellable(asyncio.Future[None]):
    """Whoever awaits it gets a cancel only once it is done. A tracer that is half run cannot be left."""

    def cancel(self, msg: object = None) -> bool:
        return False


class _StepOutcome:
    """As much of a `concurrent.futures.Future` as a step needs, at a fraction of its cost."""

    __slots__ = ("_error", "_value", "over")

    def __init__(self) -> None:
        self.over = _Uncancellable()
        self._error: BaseException | None = None

    def set_running_or_notify_cancel(self) -> bool:
        return True

    def set_result(self, result: Any) -> None:
        self._value = result
        self.over.get_loop().call_soon_threadsafe(self.over.set_result, None)

    def set_exception(self, exception: BaseException | None) -> None:
        self._error = exception
        self.set_result(None)

    def result(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._value
