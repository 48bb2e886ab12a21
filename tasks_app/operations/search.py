"""Finding tasks and workflow runs by what people know of them. No search matches what a page would mask."""

import re
from collections.abc import Iterator
from datetime import datetime
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

from tasks_app.celery.canvases.progress import id_for
from tasks_app.core import registry
from tasks_app.core.masking import arguments_json, masked, masked_repeats, masked_text, shown
from tasks_app.core.notation import parse_id
from tasks_app.engine import db
from tasks_app.engine.dialects import as_json
from tasks_app.models import CanvasPart, TaskRun, WorkflowKey, WorkflowRun, WorkflowView
from tasks_app.workflows import messages, steps

# Arguments and errors have no index, which every task would pay for. So a search reads this many rows.
SEARCHED_ROWS = 20_000
# Failures lie scattered among the other runs, so each of them costs a page of the table.
SEARCHED_FAILURES = 5000
MOST_FOUND = 300
MOST_WORDS = 8
LARGEST_PAGE = 2000

Position = datetime | int


class Found(NamedTuple):
    rows: QuerySet[Any]
    stopped_at: Position | None = None  # If there were so many that it did not look any further back.


def edge(rows: QuerySet[Any], cursor: str, size: int) -> Position | None:
    """Where the newest `size` rows end along an indexed field, or None if there are no more than those."""
    found: Position | None = rows.order_by(f"-{cursor}").values_list(cursor, flat=True)[size:].first()
    return found


def tasks_by_id(rows: QuerySet[Any], text: str) -> QuerySet[Any] | None:
    """Look up `#77`, or Celery's id, in the whole table. A bare number is more likely an argument."""
    text = text.strip()
    if text.startswith("#") and (task_id := parse_id(text)) is not None:
        return rows.filter(**{"task_id" if rows.model is TaskRun else "id": task_id})
    calls = rows.filter(external_id=text)
    if calls.order_by().exists():
        return calls
    # The id that a caller holds is that of a group or of a last link, which may never have been sent.
    canvas_id = id_for(text)
    parts = CanvasPart.objects.filter(canvas=canvas_id).values("external_id") if canvas_id else None
    return None if parts is None else rows.filter(external_id__in=parts)


def tasks(rows: QuerySet[Any], text: str, cursor: str, most: int) -> Found:
    """The newest rows that have each word in their type, name, arguments or error. Pass a window of them."""
    words = re.findall(r"""[^\s=,"']+""", text)[:MOST_WORDS]
    fields = ["type", "name", "data", *(["error"] if rows.model is TaskRun else [])]
    patterns = [re.compile(_pattern(word), re.IGNORECASE) for word in words]
    # The database finds the candidates, and each is then held against what its page shows.
    candidates = rows.filter(*(reduce(or_, [_has(field, word) for field in fields]) for word in words))
    columns = candidates.order_by(f"-{cursor}", "-pk").values_list("pk", cursor, "headers", *fields)
    found, stopped_at = [], None
    for pk, position, *call in _in_growing_pages(columns, most):
        visible = _as_shown(*call)
        if all(pattern.search(visible) for pattern in patterns):
            found.append(pk)
        if len(found) == most:
            stopped_at = position
            break
    return Found(rows.filter(pk__in=db.listed(found)), stopped_at)


def _in_growing_pages(rows: QuerySet[Any, Any], size: int) -> Iterator[Any]:
    """The first page mostly does. A cursor would have the server work out every row beforehand."""
    start = 0
    while True:
        page = list(rows[start : start + size])
        yield from page
        if len(page) < size:
            return
        start, size = start + size, min(4 * size, LARGEST_PAGE)


def _has(field: str, word: str) -> Q:
    if word.isdecimal():
        return Q(**{f"{field}__contains": word, f"{field}__regex": _pattern(word)})
    return Q(**{f"{field}__icontains": word})


def _pattern(word: str) -> str:
    """A number is found whole: 77 is not in 1770."""
    return f"(^|[^0-9]){word}([^0-9]|$)" if word.isdecimal() else re.escape(word)


def _as_shown(headers: Any, task_type: str, name: str | None, data: Any, error: str = "") -> str:
    stored = arguments_json(task_type, data)
    arguments = masked_repeats(as_json(masked(shown(task_type, data, headers))), stored)
    return "\n".join([task_type, name or "", arguments, error and masked_text(error, stored)])


def workflow_runs_by_key(rows: QuerySet[WorkflowRun], text: str) -> QuerySet[WorkflowRun] | None:
    """The runs with this id, or that were started with this key, or that a view holds under it."""
    registry.discover()
    key, number = text.strip(), parse_id(text)
    ids = [key, *(messages.digest(workflow, key) for workflow in steps.plans)]
    in_views = [
        messages.digest(store, view, value)
        for store, view in WorkflowView.objects.values_list("store", "name")
        for value in ([key] if number is None else [key, number])
    ]
    found = [
        *WorkflowRun.objects.filter(key__in=ids).values_list("pk", flat=True),
        *WorkflowKey.objects.filter(digest__in=in_views).values_list("run", flat=True)[:MOST_FOUND],
    ]
    return rows.filter(pk__in=found) if found else None
