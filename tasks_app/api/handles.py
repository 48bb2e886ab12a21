"""Following a task from the outside."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, overload

from celery.result import AsyncResult

from tasks_app.api import context
from tasks_app.core import registry
from tasks_app.core.celery_internals import project_app
from tasks_app.core.durations import Duration, to_seconds
from tasks_app.core.notation import parse_id
from tasks_app.core.progress import Progress
from tasks_app.engine import control, hooks, queues, wakeups
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.control import TaskStatus
from tasks_app.exceptions import InvalidInput, TaskCancelled, TaskFailed, WaitTimeout, WrongState
from tasks_app.models import RunStatus, TaskRun, WorkerTask

R = TypeVar("R")

WARN_SECONDS = 3.0

logger = logging.getLogger("belfry")


@dataclass(frozen=True)
class TaskHandle(Generic[R]):
    """It holds only the id, so `TaskHandle(id)` finds the task again from anywhere."""

    id: int

    def __post_init__(self) -> None:
        number = parse_id(str(self.id))  # It may have come back from a URL or a form, as text.
        if number is None:
            raise InvalidInput(f"A task's id is a whole number, not {self.id!r}.")
        object.__setattr__(self, "id", number)

    @classmethod
    def of(cls, result: "AsyncResult[R] | str") -> "TaskHandle[R]":
        """Return the handle of a Celery call, from its `AsyncResult` or its id.

        For a call that was never sent because an earlier part of its canvas failed, it is that part's handle.
        """
        celery_id = str(getattr(result, "id", result))
        found = (find(celery_id) for find in (control.id_for, *hooks.stand_ins))
        if (task_id := next(filter(None, found), None)) is None:
            raise WrongState(
                f"There is no task for the Celery call {celery_id}: it is not sent, or not stored."
            )
        return cls(task_id)

    @property
    def async_result(self) -> "AsyncResult[R]":
        """What Celery returned for the call that this task is."""
        row = control.live_task(self.id) or self.run
        if row is None or row.external_id is None:
            raise WrongState(f"Task {self.id} is not a call that was made through Celery.")
        return project_app().AsyncResult(row.external_id)  # type: ignore[no-any-return]

    @property
    def status(self) -> TaskStatus:
        return control.status_of(self.id)

    @property
    def run(self) -> TaskRun | None:
        """The record of the last attempt, once the task is over. If it was absorbed, that is its leader's."""
        own = TaskRun.objects.filter(task_id=self.id, final=True).first()
        return (TaskHandle(own.absorbed_by).run or own) if own and own.absorbed_by else own

    @property
    def progress(self) -> Progress | None:
        """What the running attempt last reported, or the last attempt once the task is over."""
        live = WorkerTask.objects.filter(id=self.id).values_list("progress").first()
        stored = live[0] if live else (run := self.run) and run.progress
        return Progress(*stored) if stored else None

    def wait(self, timeout: Duration | None = None) -> R:
        """Return the result. Raise TaskFailed if there is none, or WaitTimeout after `timeout`."""
        wait_for(lambda: not self.status.is_live, timeout, f"Task {self.id}")
        if (run := self.run) is None:
            raise WrongState(f"There is no task {self.id}: it was rolled back, or its history was purged.")
        if run.status == RunStatus.CANCELLED:
            raise TaskCancelled(f"Task {self.id} was cancelled.")
        if run.status == RunStatus.FORWARDED:
            raise WrongState(
                f"Task {self.id} was handed to the broker. Ask Celery for the result of {run.result}."
            )
        if run.status != RunStatus.SUCCEEDED:
            raise TaskFailed(f"Task {self.id} failed: {run.error}")
        known = registry.lookup(run.type)
        result: R = known.result_in(run.result) if known else run.result
        return result

    def cancel(self) -> bool:
        """End the task, interrupting it if it runs. Return False if it was over already."""
        return bool(control.cancel([self.id]))

    def retry(self) -> "TaskHandle[R]":
        """Enqueue a failed or cancelled task again, as a new task."""
        if (run := self.run) is None:
            raise WrongState(f"Task {self.id} is {self.status}; only one that has failed can be retried.")
        return TaskHandle(control.retry(run.pk))


class TaskHandles(Sequence[TaskHandle[R]]):
    """The handles of many tasks, made only when they are asked for."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._ids = ids

    def __len__(self) -> int:
        return len(self._ids)

    @overload
    def __getitem__(self, index: int) -> TaskHandle[R]: ...
    @overload
    def __getitem__(self, index: slice) -> "TaskHandles[R]": ...
    def __getitem__(self, index: int | slice) -> "TaskHandle[R] | TaskHandles[R]":
        return TaskHandles(self._ids[index]) if isinstance(index, slice) else TaskHandle(self._ids[index])

    def __repr__(self) -> str:
        return f"<{len(self)} task handles>"


def checked_timeout(timeout: object) -> float | None:
    return None if timeout is None else to_seconds("The timeout", timeout)


def wait_for(is_over: Callable[[], bool], timeout: Duration | None, subject: str) -> None:
    """Ask the database, eagerly at first, until something that workers are doing is over."""
    timeout = checked_timeout(timeout)
    began, next_warning = time.monotonic(), WARN_SECONDS
    while not is_over():
        if wakeups.awaits_commit():
            raise WrongState(f"{subject} cannot be awaited before the transaction that enqueued it commits.")
        waited = time.monotonic() - began
        if timeout is not None and waited >= timeout:
            raise WaitTimeout(f"{subject} is not over after {timeout:g} s.")
        if waited >= next_warning and (waiter := context.running.get()) and queues.with_ready_tasks():
            next_warning = 4 * waited
            _warn_of_deadlock(waiter, subject)
        time.sleep(min(0.002 + waited / 10, 0.25))


def _warn_of_deadlock(waiter: ClaimedTask, subject: str) -> None:
    text = (
        f"Task {waiter.type} #{waiter.id} waits for {subject[0].lower()}{subject[1:]}, and other work has "
        "not started. If every worker is full of tasks that wait, none can end. Use a workflow or a batch."
    )
    logger.warning("%s", text)
    if waiter.output is None:
        waiter.publish_output(text)
