"""How the admin writes links, times, counts, states and arguments."""

import json
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

from django import template
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html

from tasks_app.core.masking import masked, masked_repeats, masked_text, named, shown
from tasks_app.core.notation import time_with_zone
from tasks_app.engine.dialects import as_json
from tasks_app.models import Beat, FutureTask, Worker, WorkerTask
from tasks_app.models.tasks import Call
from tasks_app.operations import access, attempts, clock, states

register = template.Library()
register.filter("progress", attempts.progress_of)

NOTHING = "–"  # noqa: RUF001
TABS = (
    *("Job", "JobRun", "WorkerTask", "FutureTask", "TaskRun", "TaskBatch", "WorkflowRun"),
    *("Queue", "LimitOverride", "Worker", "Notification", "Tenant"),
)
WITHOUT_TAB = ("Beat", "RecurrentTask")


def url_of(model_name: str, pk: object) -> str:
    return reverse(f"admin:tasks_app_{model_name}_change", args=[pk])


def list_url(model_name: str, **filters: object) -> str:
    return f"{reverse(f'admin:tasks_app_{model_name}_changelist')}?{urlencode(filters)}".removesuffix("?")


@register.filter
def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60), ("s", 1):
        if seconds >= size:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f}".removesuffix(".0") + f"\xa0{unit}"
    return f"{max(seconds, 0) * 1000:.0f}\xa0ms" if seconds >= 0.001 else "<\xa01\xa0ms"


@register.filter
def age(moment: datetime | None) -> str:
    return duration(max(round((clock.now() - moment).total_seconds()), 1)) if moment else NOTHING


@register.filter
def exactly(moment: datetime | None) -> str:
    return time_with_zone(moment, timezone.get_current_timezone()) if moment else NOTHING


@register.filter
def when(moment: datetime | None) -> str:
    """How long ago or how soon, with the exact time as its tooltip."""
    if not moment:
        return NOTHING
    ahead = round((moment - clock.now()).total_seconds())
    words = "just now" if not ahead else f"in {duration(ahead)}" if ahead > 0 else f"{duration(-ahead)} ago"
    return format_html('<time datetime="{}" title="{}">{}</time>', moment.isoformat(), exactly(moment), words)


@register.filter
def badge(state: str, label: str = "") -> str:
    return format_html('<span class="badge {}">{}</span>', state, label or state.replace("_", " "))


@register.filter
def state(row: WorkerTask | FutureTask | Worker | Beat) -> str:
    return badge(states.of_service(row) if isinstance(row, Worker | Beat) else states.of_task(row))


@register.filter
def arguments(call: Call) -> Any:
    return named(call.type, call.data)


@register.filter
def shown_arguments(call: Any) -> Any:
    return shown(call.type, call.data, call.headers)


@register.filter
def pretty(value: Any, arguments: Any = None) -> str:
    """JSON to read, with its own secrets masked, and those of the arguments that it came from."""
    shown = json.dumps(masked(value), indent=2, ensure_ascii=False)
    return masked_repeats(shown, as_json([value, arguments]))


@register.filter
def scrubbed(text: str, arguments: Any = None) -> str:
    """An error or output, without the secrets that it repeats."""
    return masked_text(text, as_json(arguments))


@register.inclusion_tag("admin/tasks_app/parts/tabs.html", takes_context=True)
def belfry_tabs(context: template.Context) -> dict[str, object]:
    apps = [app for app in context.get("available_apps") or [] if app["app_label"] == "tasks_app"]
    pages = {page["object_name"]: page for app in apps for page in app["models"] if page["admin_url"]}
    names = [name for name in dict.fromkeys([*TABS, *pages]) if name in pages and name not in WITHOUT_TAB]
    request = context["request"]
    tabs = [("Overview", app["app_url"]) for app in apps]
    tabs += [(pages[name]["name"], pages[name]["admin_url"]) for name in names]
    if "Job" in pages and access.may_read_log(request.user):
        tabs.append(("Action log", pages["Job"]["admin_url"] + "actions/"))
    return {
        "tabs": tabs,
        "current": max((url for _, url in tabs if request.path.startswith(url)), default=""),
    }
