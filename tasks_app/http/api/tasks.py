"""Tasks. One id stands for a task whether it is for later, due or over."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any, Literal, Self

from django.db.models import Q
from ninja import Query, Router, Status
from pydantic import Field

from tasks_app.api import tasks as api
from tasks_app.api.edits import edited_call
from tasks_app.core import codec, registry, typed_arguments
from tasks_app.exceptions import WrongState
from tasks_app.http.api import base
from tasks_app.http.api.base import Id, IdempotencyKey, Input, Label, Number, Output, Page, Paging, Request
from tasks_app.http.api.errors import blaming, or_refusal
from tasks_app.http.callers import Forbidden
from tasks_app.models import FutureTask, RunStatus, TaskRun, WorkerTask
from tasks_app.models.tasks import BATCH
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import actions, starts
from tasks_app.operations.monitoring import task_facts
from tasks_app.operations.monitoring.task_facts import ATTEMPTS_SHOWN as ATTEMPTS_SHOWN
from tasks_app.operations.reading.task_rows import TaskRow

LiveStatus = Literal["scheduled", "retrying", "waiting", "held", "running"]
FinalStatus = Literal["succeeded", "failed", "cancelled", "forwarded"]

router = Router(tags=["tasks"])


class Progress(Output):
    done: float
    total: float | None


class Attempt(Output):
    task_id: int
    attempt: int
    status: RunStatus
    worker: str | None
    started_at: datetime | None
    finished_at: datetime
    duration: float | None
    exit_code: int | None
    result: Any
    error: str
    traceback: str
    output: str | None
    log: str | None
    progress: Progress | None

    @classmethod
    def masked(cls, run: TaskRun) -> Self:
        return cls(**task_facts.attempt(run))


class TaskSummary(Output):
    id: int
    type: str
    name: str | None
    queue: str
    status: LiveStatus | Literal["cancelling"] | FinalStatus
    worker_is_silent: bool = Field(description="It counts as running, but its worker no longer reports.")
    attempt: int
    external_id: str | None = Field(description="Its id in Celery.")
    enqueued_at: datetime
    due_at: datetime | None
    finished_at: datetime | None
    error: str
    retried_as: int | None


class Task(TaskSummary):
    arguments: Any
    options: codec.Object
    result: Any
    output: str | None = Field(description="So far, while it runs.")
    log: str | None = Field(description="So far, while it runs.")
    progress: Progress | None
    canvas: int | None = Field(description="The chain, group or chord that it is part of.")
    obstacles: list[str] = Field(description="Why it does not start.")
    attempts: list[Attempt] = Field(description=f"The last {ATTEMPTS_SHOWN} that have ended, oldest first.")


class TaskFilters(Paging):
    status: LiveStatus | FinalStatus | None = None
    type: Label | None = None
    name: Label | None = None
    queue: Label | None = None
    batch: Number | None = None


class NewTask(Input):
    type: Label
    arguments: codec.Object = {}
    options: codec.Object = Field({}, description="Task options, such as queue, priority and attempts.")
    name: Label | None = None
    run_after: Any = Field(None, description="An ISO 8601 time with its offset, seconds, or text such as 5m.")

    def call(self, within: str = "") -> tuple[api.Task[..., object], codec.Object]:
        with blaming(f"{within}type"):
            task = api.Task.named(self.type)
        with blaming(f"{within}arguments"):
            task.task_type.encode(self.arguments)
            arguments = typed_arguments.fitted_arguments(task.task_type, self.arguments)
        for option, value in self.options.items():
            with blaming(f"{within}options.{option}"):
                task.options.replace(**{option: value})
        with blaming(f"{within}options"):
            task = task.using(**self.options)
        with blaming(f"{within}name"):
            task = task.using(name=self.name)
        with blaming(f"{within}run_after"):
            return task.using(run_after=_moment(self.run_after)), arguments


class Edits(Input):
    arguments: codec.Object = Field({}, description="Those that are to change, by name.")


def check_types(request: Request, task_types: Iterable[str]) -> None:
    """Before they are looked up, since the hints for a wrong call name tasks and their arguments."""
    user = base.operator(request, WorkerTask)
    if not all(access.may_enqueue(user, each) for each in set(task_types)):
        raise Forbidden(access.NOT_PRIVILEGED)


@router.post("/tasks", response=or_refusal(Task, 200, 201))
def enqueue_task(request: Request, body: NewTask, key: IdempotencyKey = None) -> Status[Task]:
    check_types(request, [body.type])

    def enqueue() -> int:
        task, arguments = body.call()
        with blaming("arguments"):
            return starts.enqueue(request.auth, task, arguments, base.VIA).pk

    return base.once(
        request, key, ["enqueue", body.model_dump()], enqueue, lambda made: _details(task_facts.find(made))
    )


@router.get("/tasks", response=or_refusal(Page[TaskSummary]))
def list_tasks(request: Request, query: Query[TaskFilters]) -> Page[TaskSummary]:
    """The newest first, without those of a kind that the account may not view."""
    in_batch = Q() if query.batch is None else Q(owner_kind=BATCH, owner_id=query.batch)
    sources = list(task_facts.sources(query.status, query.equal("type", "name", "queue") & in_batch))
    if not (allowed := [each for each in sources if access.may_view(request.auth, each.rows.model)]):
        base.viewer(request, sources[0].rows.model)
    ids, rest = query.ids(*allowed)
    found = task_facts.summaries(ids, base.ERROR_EDGE)
    return Page[TaskSummary](items=[TaskSummary(**facts) for facts in found], next=rest)


@router.get("/tasks/{id}", response=or_refusal(Task))
def read_task(request: Request, id: Id) -> Task:
    return _details(_find(request, id))


@router.post("/tasks/{id}/cancel", response=or_refusal(Task))
def cancel_task(request: Request, id: Id) -> Task:
    """A task that runs is interrupted within a moment, and may yet succeed first."""
    row = _find(request, id)
    user = base.operator(request, type(row))
    if isinstance(row, TaskRun):
        raise WrongState(f"Task {id} is over already.")
    base.act(user, actions.cancel_tasks, row)
    return _details(task_facts.find(id))


@router.post("/tasks/{id}/retry", response=or_refusal(Task, 201))
def retry_task(request: Request, id: Id, body: Edits | None = None) -> Status[Task]:
    """Enqueue a failed or cancelled task again, once, and answer with the new task."""
    row = _find(request, id)
    user = base.operator(request, type(row))
    if not isinstance(row, TaskRun):
        raise WrongState(f"Task {id} is not over; only one that failed or was cancelled can be retried.")
    if body and body.arguments:
        check_types(request, [row.type])
        with blaming("arguments"):
            call = edited_call(
                row, typed_arguments.fitted_arguments(registry.require(row.type), body.arguments)
            )
        actions.retry_edited(user, row, call, base.VIA)
    else:
        base.act(user, actions.retry_tasks, row)
    row.refresh_from_db(fields=["retried_as"])
    return Status(201, _details(task_facts.find(row.retried_as or 0)))


def _moment(given: Any) -> Any:
    with suppress(ValueError):
        return datetime.fromisoformat(given) if isinstance(given, str) and "-" in given else given
    return given


def _find(request: Request, task_id: int) -> TaskRow:
    if not any(access.may_view(request.auth, model) for model in (WorkerTask, FutureTask, TaskRun)):
        raise Forbidden("This account may not view tasks.")
    row = task_facts.find(task_id)
    base.viewer(request, type(row))
    return row


def _details(row: TaskRow) -> Task:
    return Task(**task_facts.details(row))
