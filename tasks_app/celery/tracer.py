"""Following a call through Celery's tracer, so that its attempt knows how far it has got."""

import inspect
from collections.abc import Callable
from copy import copy
from functools import wraps
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend

from tasks_app.celery.attempts import Attempt, current
from tasks_app.celery.results.reports import Report, is_belfry_backend
from tasks_app.celery.running import coroutines
from tasks_app.celery.running.worker_settings import this_worker
from tasks_app.celery.serialized import to_text
from tasks_app.core import celery_internals
from tasks_app.exceptions import Fail


class Tracer:
    """Celery's tracer for one task, which also tells the attempt when the task's own code is over."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._run: object = None

    def current(self) -> Callable[..., Any]:
        task = self._task
        if self._run is None or vars(task).get("run") is not self._run:  # A test may have replaced it.
            coroutines.prepare(task)
            task.run = _watched(task, task.run)
            self._trace = celery_internals.build_tracer(task, this_worker.hostname)
            self._run = task.run
        return self._trace


def _watched(task: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(run)
    def body(*args: Any, **kwargs: Any) -> Any:
        attempt = current.get()
        if attempt is None or attempt.task is not task or attempt.in_body:
            return run(*args, **kwargs)
        with _InBody(attempt):
            result = run(*args, **kwargs)
            if inspect.isasyncgen(result):  # Celery would take it for the result of code that has not run.
                raise Fail(f"{task.name} is an `async def` that yields, which a task cannot be.")
            if not inspect.iscoroutine(result):
                return result
            if not coroutines.is_awaited_by_own_call(task):
                return coroutines.wait(result)
        return rest_of_body(attempt, result)

    async def rest_of_body(attempt: Attempt, coroutine: coroutines.AnyCoroutine) -> Any:
        with _InBody(attempt):
            return await coroutine

    return body


class _InBody:
    """Around a task's own code."""

    def __init__(self, attempt: "Attempt") -> None:
        self._attempt = attempt

    def __enter__(self) -> None:
        attempt = self._attempt
        attempt.in_body, attempt.is_ending, attempt.body_is_over = True, False, False

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        attempt = self._attempt
        attempt.in_body, attempt.is_ending, attempt.body_is_over = False, True, True
        if isinstance(error, Exception):
            meant = attempt.withdraw_retry(error)
            attempt.consider_retry(meant or error)
            if meant:
                raise meant from meant.__cause__


def _without_chord(request: Any) -> Any:
    request = copy(request)
    request.chord = None
    return request


def mark_as_done(
    mark: Callable[..., Any],
    backend: Any,
    task_id: str,
    result: Any,
    request: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not ((attempt := current.get()) and attempt.id == str(task_id) and attempt.is_ending):
        return mark(backend, task_id, result, request, *args, **kwargs)
    attempt.is_ending = False
    if is_belfry_backend(backend) or isinstance(backend, DisabledBackend):
        return mark(backend, task_id, result, request, *args, **kwargs)
    # Nobody may see a success whose next link could still be lost. If this worker froze, and another has
    # rescued the task, the links are refused. The rescue, or the next attempt, then writes the result.
    if attempt.calls and not attempt.commit_links():
        return None
    if attempt.is_in_repaired_chord(backend, request):
        meta = backend.encode({"result": backend.encode_result(result, states.SUCCESS)})
        attempt.report, request = Report(states.SUCCESS, to_text(meta)), _without_chord(request)
    with attempt.telling_backend():
        return mark(backend, task_id, result, request, *args, **kwargs)


def mark_as_failure(mark: Callable[..., Any], backend: Any, task_id: str, *args: Any, **kwargs: Any) -> Any:
    if not ((attempt := current.get()) and attempt.id == str(task_id)):
        return mark(backend, task_id, *args, **kwargs)
    if attempt.is_in_repaired_chord(backend, kwargs.get("request")):
        kwargs["request"] = _without_chord(kwargs["request"])
    with attempt.telling_backend():
        return mark(backend, task_id, *args, **kwargs)
