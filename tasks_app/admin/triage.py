"""Pages that look across the tables of tasks: every state at once, and failures by their error."""

from typing import Any, NamedTuple

from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse

from tasks_app.admin.base import BelfryAdmin, Context
from tasks_app.admin.guard import require
from tasks_app.core.notation import parse_id
from tasks_app.models import FutureTask, TaskCanvas, TaskRun, WorkerTask
from tasks_app.models.tasks import RUNNING
from tasks_app.operations import states
from tasks_app.operations.accounts import access
from tasks_app.operations.monitoring import failures
from tasks_app.operations.reading import search, task_rows
from tasks_app.templatetags.belfry_admin import list_url

ROWS = 8
GROUPS = 50
NARROWING = ("type", "queue", "name")


class Part(NamedTuple):
    title: str
    model: type[Model]
    condition: Q
    filters: dict[str, str]  # Those that give the same rows in the model's own list.


PARTS = (
    Part("Running", WorkerTask, RUNNING, {"state": "running"}),
    Part("Waiting or held", WorkerTask, ~RUNNING, {}),
    Part("For later", FutureTask, Q(), {}),
    Part("Failed", TaskRun, states.FAILED, {"outcome": "failures"}),
    Part("Ended otherwise", TaskRun, ~states.FAILED, {}),
)


def all_tasks(page: BelfryAdmin, request: HttpRequest) -> HttpResponse:
    given = {name: text for name in ("q", *NARROWING) if (text := _parameter(request, name))}
    sections = []
    for part in PARTS:
        own: Any = page.admin_site.get_model_admin(part.model)
        if own.has_view_permission(request):
            rows = _first_rows(own.get_queryset(request).defer(*own.list_defer), part, own.scan_by, given)
            own.prepare(request, rows)
            sections.append((part.title, rows, list_url(own.opts.model_name, **part.filters, **given)))
    require(sections)
    task_id = parse_id(text) if (text := given.get("q", "")).isdecimal() else None
    namesake = task_rows.latest(task_id) if task_id else None
    context: Context = {
        "title": "Tasks",
        "opts": None,
        "sections": sections,
        "given": given,
        "window": search.SEARCHED_ROWS,
        "failures_window": search.SEARCHED_FAILURES,
        "namesake": namesake and access.may_view(request.user, type(namesake)) and namesake,
        "canvas_id": "q" in given
        and access.may_view(request.user, TaskCanvas)
        and search.canvas_id(given["q"]),
        "may_enqueue": page.has_add_permission(request),
    }
    return page.page(request, "all_tasks.html", context)


def _first_rows(table: QuerySet[Any], part: Part, cursor: str, given: dict[str, str]) -> list[Any]:
    rows = table.filter(part.condition, **{name: given[name] for name in NARROWING if name in given})
    if "q" in given and (exact := search.tasks_by_id(rows, given["q"])) is not None:
        return list(exact[:ROWS])
    # A part with a filter has an index of its own.
    candidates = table.filter(part.condition) if part.filters else table
    size = search.SEARCHED_FAILURES if part.condition is states.FAILED else search.SEARCHED_ROWS
    needs_a_scan = given or (part.condition and not part.filters)
    if needs_a_scan and (edge := search.edge(candidates, cursor, size)):
        rows = rows.filter(**{f"{cursor}__gte": edge})
    if "q" in given:
        rows = search.tasks(rows, given["q"], cursor, ROWS).rows
    return list(rows[:ROWS])


def failure_groups(page: BelfryAdmin, request: HttpRequest) -> HttpResponse:
    require(page.has_view_permission(request))
    runs, task_type = page.get_queryset(request), _parameter(request, "type")
    groups, total = failures.groups(runs.filter(type=task_type) if task_type else runs, GROUPS)
    task_rows.describe_calls([group.example for group in groups])
    context: Context = {
        "title": f"Failures of {task_type}" if task_type else "Failures",
        "opts": None,
        "groups": groups,
        "total": total,
        "others": total.number - sum(group.count for group in groups),
        "may_act": page.has_operate_permission(request),
    }
    return page.page(request, "failures.html", context)


def _parameter(request: HttpRequest, name: str) -> str:
    return request.GET.get(name, "").replace("\0", "").strip()
