"""For your own tests: see what was enqueued, and run it in the test's process. It needs only the database."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any, cast
from unittest.mock import patch

import celery
from django.test import TestCase, override_settings

from tasks_app import conf
from tasks_app.api.context import running
from tasks_app.api.tasks import AnyTask, Task
from tasks_app.celery import durability
from tasks_app.core import codec, encryption, registry
from tasks_app.core.celery_internals import forget_backend, project_app
from tasks_app.core.durations import Duration
from tasks_app.core.masking import PARAMS_HEADER
from tasks_app.core.options import checked_moment, checked_queue
from tasks_app.engine.database import db
from tasks_app.engine.publisher import publisher
from tasks_app.engine.tasks import checkpoints
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import InvalidInput, TaskFailed
from tasks_app.jobs.steps.launch import slot_headers
from tasks_app.models import FutureTask, TaskRun, WorkerTask
from tasks_app.models.jobs import JOB
from tasks_app.models.runs import FAILURES
from tasks_app.testing import clock
from tasks_app.worker import inline

__all__ = [
    "Enqueued",
    "advance",
    "as_task",
    "assert_enqueued",
    "assert_not_enqueued",
    "enqueued",
    "now",
    "run_due",
    "storing_celery_calls",
]

__unittest = __tracebackhide__ = True  # A failed assertion points at the test, in unittest and in pytest.


@dataclass(frozen=True)
class Enqueued:
    id: int
    type: str
    arguments: codec.Object
    name: str | None
    queue: str
    priority: int
    run_after: datetime | None = None


def enqueued(task: "AnyTask | None" = None) -> list[Enqueued]:
    """Return the tasks that are not over, of one type or of all, in the order in which they were enqueued."""
    chosen = {} if task is None else {"type": _type_of(task).name}
    columns = ("id", "type", "data", "name", "queue", "priority")
    due = WorkerTask.objects.filter(**chosen).values_list(*columns)
    later = FutureTask.objects.filter(**chosen).values_list(*columns, "execution_time")
    return sorted((_enqueued(*row) for row in (*due, *later)), key=lambda each: each.id)


def assert_enqueued(task: AnyTask, /, *args: Any, **kwargs: Any) -> Enqueued:
    """Assert that exactly one such task waits, and return it. With no arguments, any call of it counts."""
    found = _calls(task, args, kwargs)
    if len(found) != 1:
        raise AssertionError(_complaint("once", len(found), task, args, kwargs))
    return found[0]


def assert_not_enqueued(task: AnyTask, /, *args: Any, **kwargs: Any) -> None:
    """Assert that no such task waits. With no arguments, any call of it counts."""
    if found := _calls(task, args, kwargs):
        raise AssertionError(_complaint("never", len(found), task, args, kwargs))


def run_due(
    queue: str | None = None, *, after: Duration | None = None, allow_failures: bool = False
) -> list[TaskRun]:
    """Run what is due, and all that it makes due, and return the record of each attempt in order.

    `after` first brings the tasks for later that much nearer. If a task has failed for good, this raises
    TaskFailed once all have run, unless `allow_failures` is set.
    """
    if queue is not None:
        checked_queue(queue)
    if isinstance(after, datetime):
        raise InvalidInput(f"`after` must be a duration, not {after!r}.")
    if after is not None and (seconds := checked_moment("`after`", after)):
        clock.bring_nearer(timedelta(seconds=cast(float, seconds)))
    return _runs_of(_run_all(queue), allow_failures)


def advance(time: Duration | datetime, *, allow_failures: bool = False) -> list[TaskRun]:
    """Move time on by a duration or to a moment. Schedules fire and tasks run, each when its time comes.

    It returns and raises as `run_due` does. `timezone.now()` stays as it is.
    """
    endings: list[Outcome] = []
    with patch.object(publisher, "send"):
        for _ in clock.moments_until(checked_moment("time to advance", time)):
            endings += _run_all(None)
    return _runs_of(endings, allow_failures)


def now() -> datetime:
    """Return the time that `advance` has reached."""
    return clock.now()


@contextmanager
def as_task(
    task: AnyTask,
    *,
    attempt: int = 1,
    name: str | None = None,
    headers: codec.Object | None = None,
    slot: datetime | None = None,
    params: codec.Object | None = None,
    checkpoint: Any = None,
) -> Iterator[ClaimedTask]:
    """Within the block, `current_task()` works, so that a task that uses it can be called directly."""
    task = Task.of(task)
    if slot is not None:
        checked_moment("The slot", slot)
        headers = {**(headers or {}), **slot_headers(slot, getattr(slot.tzinfo, "key", "UTC"))}
    if params:
        headers = {**(headers or {}), PARAMS_HEADER: params}
    current = ClaimedTask(
        id=0,
        type=task.type,
        name=name,
        data="{}",
        stored_options=task.options.to_json(),
        attempt=attempt,
        attempts=max(task.options.attempts, attempt),
        crashes=0,
        owner_kind=JOB if slot else None,
        owner_id=None,
        owner_step=None,
        limit_key=None,
        unknown_since=None,
        cancelled=False,
        token=0,
        stored_headers=codec.encode(headers) if headers else None,
        unstored_checkpoints={checkpoints.DEFAULT_NAME: codec.encode(checkpoint, "checkpoint")},
    )
    token = running.set(current)
    try:
        yield current
    finally:
        running.reset(token)


@contextmanager
def storing_celery_calls() -> Iterator[None]:
    """Store Celery's calls as in production. Otherwise a test's calls go where they would without Belfry."""
    settings, chosen = project_app().conf, conf.DURABLE_CELERY.value
    settings.get("task_always_eager")  # Celery loads them at the first read, and drops the changes so far.
    # Under a namespace, Celery 5.5 looks for the longer name first.
    not_eager = dict.fromkeys(("task_always_eager", f"{project_app().namespace}_TASK_ALWAYS_EAGER"), False)
    with (
        patch.dict(settings.changes, not_eager),
        patch.object(durability, "is_asked_by_test", True),
        override_settings(SCHEDULER_DURABLE_CELERY=chosen or True),
    ):
        _choose_backend_again()
        try:
            yield
        finally:
            _choose_backend_again()


def _choose_backend_again() -> None:
    """A project without a result backend has Belfry's only while its calls are stored."""
    if not project_app().conf.result_backend:
        forget_backend(project_app())


def _run_all(queue: str | None) -> list[Outcome]:
    endings: list[Outcome] = []
    with patch.object(publisher, "send"):
        while more := _run_and_commit(queue):
            endings += more
    return endings


def _runs_of(endings: list[Outcome], allow_failures: bool) -> list[TaskRun]:
    for ending in endings:
        if ending.status in FAILURES and not ending.next_attempt and not allow_failures:
            task = ending.task
            raise TaskFailed(f"Task {task.type} #{task.id} failed: {ending.error}\n\n{ending.traceback}")
        if ending.next_attempt and not ending.next_attempt.writes_run:
            registry.require(ending.task.type)  # A worker would wait for a deploy that brings the type.
            if ending.error and not allow_failures:  # Or for one whose function takes these arguments.
                raise TaskFailed(f"Task {ending.task.type} #{ending.task.id} cannot start: {ending.error}")
    # An atomic task's record is written before those of the tasks that ran before it in its claim.
    places = {ending.run_id: place for place, ending in enumerate(endings) if ending.run_id}
    return sorted(TaskRun.objects.filter(pk__in=db.id_list([*places])), key=lambda run: places[run.pk])


def _run_and_commit(queue: str | None) -> list[Outcome]:
    """A TestCase never commits, so what waits for a commit is called here. It may enqueue more."""
    with TestCase.captureOnCommitCallbacks(execute=True) if db.in_transaction() else nullcontext():
        return inline.run_due(lambda name: queue in (None, name))


def _enqueued(task_id: int, type: str, data: codec.Object, *rest: Any) -> Enqueued:
    known, data = registry.lookup(type), encryption.decrypt_value(data)
    return Enqueued(task_id, type, known.arguments_in(data) if known else data, *rest)


def _type_of(task: AnyTask) -> registry.TaskType:
    if isinstance(task, celery.Task) and not (
        durability.is_on(project_app()) and durability.is_durable(task)
    ):
        raise InvalidInput(
            f"The calls of {task.name} are not stored here. A test stores them within "
            "`storing_celery_calls()` or with the fixture `belfry`, if SCHEDULER_DURABLE_CELERY allows."
        )
    return Task.of(task).task_type


def _calls(task: AnyTask, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Enqueued]:
    if not (args or kwargs):
        return enqueued(task)
    task_type = _type_of(task)
    # As it would be stored, or `assert_not_enqueued` would always pass for a call that cannot be.
    stored = task_type.encode(task_type.name_arguments(args, kwargs))
    wanted = task_type.arguments_in(codec.decode(stored))
    parameters = task_type.signature.parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return [each for each in enqueued(task) if defaults | each.arguments == defaults | wanted]


def _complaint(
    expected: str, times: int, task: AnyTask, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> str:
    task_type = _type_of(task)
    wanted = _call(task_type.name, task_type.name_arguments(args, kwargs))
    waiting = "".join(f"\n  {_call(each.type, each.arguments)}" for each in enqueued()[:20]) or " nothing"
    return f"Expected {wanted} to be enqueued {expected}, but found {times}. Waiting:{waiting}"


def _call(task_type: str, arguments: Mapping[str, Any]) -> str:
    return f"{task_type}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"
