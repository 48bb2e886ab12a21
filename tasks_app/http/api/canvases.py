"""Celery's chains, groups and chords."""

from collections import Counter
from datetime import datetime

from django.db.models import Q
from ninja import Query, Router
from pydantic import Field

from tasks_app.celery.canvases.snapshot import CanvasSnapshot, CanvasStatus, PartState, id_for
from tasks_app.http.api import base
from tasks_app.http.api.base import Id, Label, Output, Page, Paging, Request
from tasks_app.http.api.errors import or_refusal
from tasks_app.models import TaskCanvas
from tasks_app.operations.acting import actions
from tasks_app.operations.reading.paging import Source

router = Router(tags=["canvases"])


class CanvasPart(Output):
    id: str = Field(description="Its id in Celery.")
    type: str
    state: PartState
    task_id: int | None
    follows: str | None = Field(description="The id of the call, or of the chord's group, that sends it.")
    chord: str | None = Field(description="The id of the group whose body gets its result.")
    is_errback: bool


class CanvasSummary(Output):
    id: int
    name: str
    created_at: datetime


class Canvas(CanvasSummary):
    status: CanvasStatus
    counts: dict[PartState, int]
    failures: list[int] = Field(description="The tasks that resuming it would retry.")
    parts: list[CanvasPart] = Field(description="In the order of their turns.")


class CanvasFilters(Paging):
    name: Label | None = None
    celery_id: Label | None = Field(None, description="The id of any of its calls or groups.")


@router.get("/canvases", response=or_refusal(Page[CanvasSummary]))
def list_canvases(request: Request, query: Query[CanvasFilters]) -> Page[CanvasSummary]:
    base.viewer(request, TaskCanvas)
    having_id = Q() if query.celery_id is None else Q(pk=id_for(query.celery_id) or 0)
    source = Source(TaskCanvas.objects.filter(having_id), query.equal("name"))
    rows, rest = query.rows(source, TaskCanvas.objects.all())
    return Page[CanvasSummary](items=[*map(CanvasSummary.of, rows)], next=rest)


@router.get("/canvases/{id}", response=or_refusal(Canvas))
def read_canvas(request: Request, id: Id) -> Canvas:
    row = base.find(base.viewer(request, TaskCanvas), TaskCanvas.objects.all(), pk=id)
    snapshot = CanvasSnapshot(row.pk)
    return Canvas.of(
        row,
        status=snapshot.status,
        counts=Counter(part.state for part in snapshot.parts.values()),
        failures=[part.task_id for part in snapshot.failures],
        parts=[CanvasPart.of(part) for stage in snapshot.stages() for part in stage],
    )


@router.post("/canvases/{id}/resume", response=or_refusal(Canvas))
def resume_canvas(request: Request, id: Id) -> Canvas:
    """Retry every part that failed or was cancelled, after which the rest follows."""
    base.act_on(request, TaskCanvas, id, actions.resume_canvases)
    return read_canvas(request, id)


@router.post("/canvases/{id}/cancel", response=or_refusal(Canvas))
def cancel_canvas(request: Request, id: Id) -> Canvas:
    base.act_on(request, TaskCanvas, id, actions.cancel_canvases)
    return read_canvas(request, id)
