"""Batches."""

from datetime import datetime
from typing import Literal

from django.db.models import Q
from ninja import Query, Router, Status
from pydantic import Field

from tasks_app.api.tasks import Task
from tasks_app.batches import members
from tasks_app.batches.batch import Batch as Handle
from tasks_app.http.api import base
from tasks_app.http.api.base import Id, IdempotencyKey, Input, Label, Output, Page, Paging, Request
from tasks_app.http.api.errors import blaming, or_refusal
from tasks_app.http.api.tasks import NewTask, check_types
from tasks_app.models import TaskBatch
from tasks_app.operations import states
from tasks_app.operations.acting import actions, starts
from tasks_app.operations.reading import batch_callbacks
from tasks_app.operations.reading.paging import Source

MOST_TASKS = 1000

router = Router(tags=["batches"])


class Counts(Output):
    pending: int
    succeeded: int
    failed: int
    cancelled: int


class Callback(Output):
    when: Literal["on_finish", "on_success"]
    type: str
    task_id: int | None = Field(description="Null until it is enqueued.")


class Batch(Output):
    id: int
    name: str
    status: TaskBatch.Status
    is_cancelled: bool
    counts: Counts
    callbacks: list[Callback]
    created_at: datetime
    finished_at: datetime | None


class NewBatch(Input):
    name: Label = "batch"
    tasks: list[NewTask] = Field(max_length=MOST_TASKS)
    on_finish: Label | None = Field(None, description="A task type that takes batch_id.")
    on_success: Label | None = None


class BatchFilters(Paging):
    name: Label | None = None
    status: TaskBatch.Status | None = None


@router.post("/batches", response=or_refusal(Batch, 200, 201))
def start_batch(request: Request, body: NewBatch, key: IdempotencyKey = None) -> Status[Batch]:
    """The batch and all of its tasks are stored, or none."""
    user = base.operator(request, TaskBatch)
    callbacks = body.model_dump(include={"on_finish", "on_success"}, exclude_none=True)
    check_types(request, [*(each.type for each in body.tasks), *callbacks.values()])

    def start() -> int:
        calls = [each.call(f"tasks.{n}.") for n, each in enumerate(body.tasks)]
        for field, task_type in callbacks.items():
            with blaming(field):
                Task.named(task_type).call_for({"batch_id": 0})
        with blaming("name"):
            batch = Handle(body.name, **callbacks)
        with blaming("tasks"):
            return starts.start_batch(user, batch, calls, base.VIA)

    return base.once(request, key, ["batch", body.model_dump()], start, lambda pk: read_batch(request, pk))


@router.get("/batches", response=or_refusal(Page[Batch]))
def list_batches(request: Request, query: Query[BatchFilters]) -> Page[Batch]:
    base.viewer(request, TaskBatch)
    wanted = query.equal("name") & (states.BATCHES[query.status].rows if query.status else Q())
    rows, rest = query.rows(Source(TaskBatch.objects.all(), wanted), TaskBatch.objects.all())
    return Page[Batch](items=_counted(rows), next=rest)


@router.get("/batches/{id}", response=or_refusal(Batch))
def read_batch(request: Request, id: Id) -> Batch:
    """Its members are under `tasks?batch=ID`."""
    return _counted([base.find(base.viewer(request, TaskBatch), TaskBatch.objects.all(), pk=id)])[0]


@router.post("/batches/{id}/cancel", response=or_refusal(Batch))
def cancel_batch(request: Request, id: Id) -> Batch:
    base.act_on(request, TaskBatch, id, actions.cancel_batches)
    return read_batch(request, id)


@router.post("/batches/{id}/retry", response=or_refusal(Batch))
def retry_batch(request: Request, id: Id) -> Batch:
    """Enqueue its failed members again, after which it can still succeed."""
    base.act_on(request, TaskBatch, id, actions.retry_batches)
    return read_batch(request, id)


def _counted(rows: list[TaskBatch]) -> list[Batch]:
    counts = members.counts([row.pk for row in rows])
    return [
        Batch.of(
            row,
            counts=Counts.of(counts[row.pk]),
            callbacks=[*map(Callback.of, batch_callbacks.of_batch(row))],
        )
        for row in rows
    ]
