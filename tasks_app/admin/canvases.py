"""Celery's chains, groups and chords: the parts of each in their order, and the way to its failures."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.http import HttpRequest

from tasks_app.admin.base import BelfryAdmin, Context, offer
from tasks_app.admin.columns import column, narrowing
from tasks_app.admin.lists import linked
from tasks_app.celery.canvases.snapshot import LIVE, CanvasSnapshot, CanvasStatus, Part, PartState, id_for
from tasks_app.models import TaskCanvas, TaskRun
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import actions
from tasks_app.operations.reading import search
from tasks_app.templatetags.belfry_admin import badge, list_url, when

FAILURES_SHOWN = 10
MOST_LISTED = 8  # A stage with more parts, or a longer stretch of stages in one state, is folded into counts.

# The first of these that any of its parts has gives a stage its colour.
_BY_URGENCY = ("failed", "running", "waiting", "scheduled", "cancelled", "forwarded", "unsent", "succeeded")
_LABELS = {PartState.UNSENT: "not sent", PartState.FORWARDED: "sent to the broker"}


class Line(NamedTuple):
    """One part, or several of one type and state."""

    badge: str
    part: Part
    number: int


class Box(NamedTuple):
    """One stage, or a stretch of them."""

    title: str
    state: str
    lines: list[Line]


def boxes(stages: list[list[Part]]) -> Iterator[Box]:
    first = 1
    for states, alike in groupby(stages, lambda stage: {part.state for part in stage}):
        stretch = [*alike]
        if len(states) == 1 and len(stretch) > MOST_LISTED:
            yield _box(
                f"Stages {first:,} to {first + len(stretch) - 1:,}", [p for each in stretch for p in each]
            )
        else:
            for number, stage in enumerate(stretch, first):
                side_by_side = f": {len(stage):,} side by side" if len(stage) > 1 else ""
                yield _box(f"Stage {number:,}{side_by_side}", stage)
        first += len(stretch)


def _box(title: str, parts: list[Part]) -> Box:
    if len(parts) > MOST_LISTED:
        kinds = [(part.type, part.state, part.is_errback) for part in parts]
        examples = dict(zip(kinds, parts, strict=True))
        numbered = [(examples[kind], number) for kind, number in Counter(kinds).items()]
    else:
        numbered = [(part, 1) for part in parts]
    lines = [Line(badge(part.state, _LABELS.get(part.state, "")), part, number) for part, number in numbered]
    states = {part.state for part in parts}
    return Box(title, next((state for state in _BY_URGENCY if state in states), ""), lines)


class TaskCanvasAdmin(BelfryAdmin):
    resume = offer(actions.resume_canvases)
    cancel = offer(actions.cancel_canvases, confirm=True)
    actions = ["resume", "cancel"]
    detail_template = "canvas.html"
    empty_text = "No chain, group or chord has been sent yet."
    list_display = ["id", narrowing("name"), column("created_at", "sent", when)]
    list_filter = [linked("name")]
    ordering = ["-id"]
    scan_by = "id"
    search_fields = ["name"]
    search_help_text = "Any of its ids in Celery, or part of the type of its first call."

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return access.may_view(request.user, TaskCanvas)

    def look_up(self, rows: QuerySet[Any], text: str) -> QuerySet[Any] | None:
        return rows.filter(pk=found) if (found := search.canvas_id(text)) else super().look_up(rows, text)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> Any:
        """An id in Celery may stand in the address too."""
        found = None if object_id.isdecimal() else id_for(object_id)
        return super().change_view(request, str(found or object_id), *args, **kwargs)

    def details(self, request: HttpRequest, canvas: TaskCanvas) -> Context:
        snapshot = CanvasSnapshot.of(canvas)
        run_ids = [part.run_id or 0 for part in snapshot.failures]
        failures = TaskRun.objects.filter(id__in=run_ids[:FAILURES_SHOWN]).only("task_id", "type", "error")
        counts = Counter(part.state for part in snapshot.parts.values())
        return {
            "status": badge(snapshot.status),
            "is_running": snapshot.status is CanvasStatus.RUNNING,
            "counts": [(_LABELS.get(state, state), counts[state]) for state in PartState if counts[state]],
            "boxes": [*boxes(snapshot.stages())],
            "failures": failures.order_by("id"),
            "other_failures": max(len(run_ids) - FAILURES_SHOWN, 0),
            "urls": {
                "due": any(counts[state] for state in LIVE) and list_url("workertask", canvas=canvas.pk),
                "later": counts[PartState.SCHEDULED] and list_url("futuretask", canvas=canvas.pk),
                "failed": list_url("taskrun", canvas=canvas.pk, outcome="final"),
                "ended": list_url("taskrun", canvas=canvas.pk),
            },
        }
