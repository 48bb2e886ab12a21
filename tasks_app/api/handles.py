"""Following a task from the outside."""

from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar, overload

from celery.result import AsyncResult

from tasks_app.api import asynchronous, waiting
from tasks_app.api.asynchronous import async_form
from tasks_app.api.edits import edited_call
from tasks_app.api.waiting import Update
from tasks_app.core import codec, encryption, features, registry
from tasks_app.core.celery_internals import project_app
from tasks_app.core.durations import Duration
from tasks_app.core.notation import parse_id
from tasks_app.core.progress import Progress
from tasks_app.engine import control, hooks
from tasks_app.engine.control import TaskStatus
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import FUTURE, TASKS
from tasks_app.engine.watching import SLOW_POLL_SECONDS, Watch
from tasks_app.exceptions import InvalidInput, MissingKey, TaskCancelled, TaskFailed, WrongState
from tasks_app.models import RunStatus, TaskRun
from tasks_app.models.runs import FAILURES

R = TypeVar("R")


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
        features.load()
        found = (find(celery_id) for find in (control.id_for, *hooks.upstream_failure_finders))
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
        return _last_runs({self.id}).get(self.id)

    @property
    def progress(self) -> Progress | None:
        """What the running attempt last reported, or the last attempt once the task is over."""
        update = _updates({self.id})[self.id]
        return update.progress if update else None

    def wait(self, timeout: Duration | None = None) -> R:
        """Return the result. Raise TaskFailed if there is none, or WaitTimeout after `timeout`."""
        waiting.wait_for(lambda: not self.status.is_live, timeout, f"Task {self.id}")
        return self._result_in(self.run)

    async def aresult(self, timeout: Duration | None = None) -> R:
        """Like `wait`, for async code. It holds neither a thread nor a connection."""
        return self._result_in(await waiting.answer(_ENDINGS, self.id, f"Task {self.id}", timeout))

    def updates(self) -> AsyncIterator[Update]:
        """Yield the task's status, progress and output: now, and whenever they change, until it is over."""
        return waiting.updates(_UPDATES, self.id, f"Task {self.id}", self._missing())

    def _missing(self) -> WrongState:
        return WrongState(f"There is no task {self.id}: it was rolled back, or its history was purged.")

    def _result_in(self, run: TaskRun | None) -> R:
        if run is None:
            raise self._missing()
        if run.status == RunStatus.CANCELLED:
            raise TaskCancelled(f"Task {self.id} was cancelled.")
        if run.status == RunStatus.FORWARDED:
            raise WrongState(
                f"Task {self.id} was handed to the broker. Ask Celery for the result of {run.result}."
            )
        if run.status != RunStatus.SUCCEEDED:
            with suppress(MissingKey):  # That it failed is news even so.
                run = run.decrypted()
            raise TaskFailed(f"Task {self.id} failed: {run.error}")
        known, run = registry.lookup(run.type), run.decrypted()
        if reason := codec.why_not_stored(run.result):
            raise WrongState(f"Task {self.id} has succeeded, but its result was not stored. {reason}")
        result: R = known.result_in(run.result) if known else run.result
        return result

    def cancel(self) -> bool:
        """End the task, interrupting it if it runs. Return False if it was over already."""
        return bool(control.cancel([self.id]))

    def retry(self, /, **changes: object) -> "TaskHandle[R]":
        """Enqueue a failed or cancelled task again, as a new task. Arguments given here replace its own."""
        if (run := self.run) is None:
            raise WrongState(f"Task {self.id} is {self.status}; only one that has failed can be retried.")
        return TaskHandle(control.retry(run.pk, edited_call(run, changes) if changes else None))

    @classmethod
    async def aof(cls, result: "AsyncResult[R] | str") -> "TaskHandle[R]":
        return await asynchronous.call(cls.of, result)

    async def astatus(self) -> TaskStatus:
        return await asynchronous.call(lambda: self.status)

    async def arun(self) -> TaskRun | None:
        return await asynchronous.call(lambda: self.run)

    async def aprogress(self) -> Progress | None:
        return await asynchronous.call(lambda: self.progress)

    async def aasync_result(self) -> "AsyncResult[R]":
        return await asynchronous.call(lambda: self.async_result)

    async def aretry(self, /, **changes: object) -> "TaskHandle[R]":
        return await asynchronous.call(partial(self.retry, **changes))

    acancel = async_form(cancel)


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


def _last_runs(ids: Collection[int], *only: str) -> dict[int, TaskRun]:
    """Return the last runs of those tasks that are over, with all their fields or `only` some."""
    if not ids:
        return {}
    found = TaskRun.objects.filter(task_id__in=db.id_list([*ids]), final=True)
    runs = {run.task_id: run for run in (found.only("task_id", "absorbed_by", *only) if only else found)}
    leaders = _last_runs({run.absorbed_by for run in runs.values() if run.absorbed_by}, *only)
    return {task_id: leaders.get(run.absorbed_by or 0, run) for task_id, run in runs.items()}


def _endings(ids: set[int]) -> dict[int, TaskRun | None]:
    over = ids - control.still_live(ids)
    runs = _last_runs(over, "type", "options", "status", "result", "error", "traceback")
    if runs:
        registry.discover()  # Not on the event loop, since a module may use the ORM as it is imported.
    return {task_id: runs.get(task_id) for task_id in over}


def _updates(ids: set[int]) -> dict[int, Update | None]:
    # One statement, so that a task on its way from one table to the other is found in one of them.
    live = db.query(
        f"""SELECT id, CASE WHEN lock_token IS NULL THEN 'waiting' ELSE 'running' END,
                   progress, output, options
            FROM {TASKS} WHERE id {(among := db.among(ids))}
            UNION ALL SELECT id, 'scheduled', progress, NULL, NULL FROM {FUTURE} WHERE id {among}"""
    )
    found = {}
    for task_id, status, progress, output, options in live:
        if output and encryption.IN_OPTIONS in options:
            output = encryption.decrypt_if_possible(output)
        found[task_id] = Update(TaskStatus(status), Progress.of(progress and codec.decode(progress)), output)
    for task_id, run in _last_runs(ids - found.keys(), "options", "status", "progress", "output").items():
        status = TaskStatus.FAILED if run.status in FAILURES else TaskStatus(run.status)
        output = encryption.decrypt_if_possible(run.output) if run.is_encrypted else run.output
        found[task_id] = Update(status, Progress.of(run.progress), output, is_over=True)
    return {task_id: found.get(task_id) for task_id in ids}


_ENDINGS = Watch(_endings)
_UPDATES = Watch(_updates, SLOW_POLL_SECONDS)
