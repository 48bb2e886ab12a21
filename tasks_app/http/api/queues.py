"""Queues and limits. Neither needs a row to exist, so they go by name."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Annotated, TypeVar

from ninja import Path, Query, Router
from pydantic import BaseModel, Field

from tasks_app import models
from tasks_app.core.limits import MOST
from tasks_app.core.options import MAX_LABEL_LENGTH
from tasks_app.exceptions import InvalidInput, NotFound
from tasks_app.http.api import base
from tasks_app.http.api.base import Input, ListQuery, Output, Page, Request
from tasks_app.http.api.errors import blaming, or_refusal
from tasks_app.operations import amounts, clock
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import switches
from tasks_app.operations.monitoring import counts
from tasks_app.operations.reading import limits

QueueName = Annotated[str, Path(max_length=MAX_LABEL_LENGTH)]
Count = Annotated[int, Field(description=f"Counting stops at {amounts.COUNT_CAP:,}.")]

router = Router(tags=["queues"])


class Queue(Output):
    name: str
    paused: bool
    workers: int = Field(description="Those that would take its next task.")
    waiting: Count
    oldest: datetime | None
    held: Count
    running: Count
    failed: Count = Field(description="In the last day.")


class FullKey(Output):
    value: str | None = Field(description="Null if it is hidden, or its tasks have been purged.")
    task_id: int | None = Field(description="A task that has this key.")
    taken: int


class Limit(Output):
    name: str
    allows: str
    override: str | None
    is_adjustable: bool
    taken: int = Field(description="By its busiest key.")
    held: Count
    keys_held: int
    full_keys: list[FullKey] = Field(description="The busiest few, for an account that may view tasks.")


class Done(BaseModel):
    detail: str


class ByName(ListQuery):
    cursor: str | None = Field(None, description="A page's `next`.")


class Override(Input):
    name: str = Field(pattern=base.ONE_LINE)
    size: int | None = Field(
        ge=0, le=MOST, strict=True, description="0 holds all tasks; null ends the override."
    )


Named = TypeVar("Named", Queue, Limit)


@router.get("/queues", response=or_refusal(Page[Queue]))
def list_queues(request: Request, query: Query[ByName]) -> Page[Queue]:
    base.viewer(request, models.Queue)
    found = counts.queue_states(failed_since=clock.now() - timedelta(days=1))
    counted = ("waiting", "held", "running", "failed")
    items, rest = _page(
        (Queue.of(each, **{n: getattr(each, n).number for n in counted}) for each in found), query
    )
    return Page[Queue](items=items, next=rest)


@router.post("/queues/{path:name}/pause", response=or_refusal(Done))
def pause_queue(request: Request, name: QueueName) -> Done:
    with blaming("name"):
        return Done(detail=switches.pause_queue(base.operator(request, models.Queue), name, base.VIA))


@router.post("/queues/{path:name}/resume", response=or_refusal(Done))
def resume_queue(request: Request, name: QueueName) -> Done:
    with blaming("name"):
        return Done(detail=switches.resume_queue(base.operator(request, models.Queue), name, base.VIA))


@router.get("/limits", response=or_refusal(Page[Limit]))
def list_limits(request: Request, query: Query[ByName]) -> Page[Limit]:
    user = base.viewer(request, models.LimitOverride)
    found = limits.states(with_keys=access.may_view(user, models.WorkerTask))
    shown = (
        Limit.of(each, held=each.held.number, full_keys=[*map(FullKey.of, each.full_keys)]) for each in found
    )
    items, rest = _page(shown, query)
    return Page[Limit](items=items, next=rest)


@router.post("/limits/override", response=or_refusal(Done))
def override_limit(request: Request, body: Override) -> Done:
    """Give a limit another size on all workers."""
    user = base.operator(request, models.LimitOverride)
    with blaming("name", (NotFound, InvalidInput)):
        return Done(detail=switches.override_limit(user, body.name, body.size, base.VIA))


def _page(items: Iterable[Named], query: ByName) -> tuple[list[Named], str | None]:
    later = sorted((each for each in items if each.name > (query.cursor or "")), key=lambda each: each.name)
    return later[: query.limit], later[query.limit - 1].name if len(later) > query.limit else None
