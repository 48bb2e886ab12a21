"""How the admin writes links, times, counts, states and arguments."""

import json
from datetime import datetime, tzinfo
from typing import Any
from urllib.parse import urlencode

from django import template
from django.db.models import Model
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html

from tasks_app.core import encryption
from tasks_app.core.masking import masked, masked_repeats, masked_text, named, shown
from tasks_app.core.notation import readable, time_with_zone
from tasks_app.core.progress import Progress
from tasks_app.engine.database.dialects import as_json
from tasks_app.models import Beat, FutureTask, TaskRun, Worker, WorkerTask
from tasks_app.models.tasks import Call
from tasks_app.operations import clock

register = template.Library()

NOTHING = "–"  # noqa: RUF001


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
def share(fraction: float | None) -> str:
    return NOTHING if fraction is None else "<\xa00.1%" if 0 < fraction < 0.001 else f"{fraction:.1%}"


@register.filter
def age(moment: datetime | None) -> str:
    return duration(max(round((clock.now() - moment).total_seconds()), 1)) if moment else NOTHING


@register.filter
def exactly(moment: datetime | None, zone: tzinfo | None = None) -> str:
    """A slot is given the zone of its schedule, since it may be on another day in the reader's."""
    return time_with_zone(moment, zone or timezone.get_current_timezone()) if moment else NOTHING


@register.filter
def when(moment: datetime | None, zone: tzinfo | None = None) -> str:
    """How long ago or how soon, with the exact time as its tooltip."""
    if not moment:
        return NOTHING
    ahead = round((moment - clock.now()).total_seconds())
    words = "just now" if not ahead else f"in {duration(ahead)}" if ahead > 0 else f"{duration(-ahead)} ago"
    tooltip = exactly(moment, zone)
    return format_html('<time datetime="{}" title="{}">{}</time>', moment.isoformat(), tooltip, words)


@register.filter
def badge(state: str, label: str = "") -> str:
    return format_html('<span class="badge {}">{}</span>', state, label or state.replace("_", " "))


@register.filter
def state(row: WorkerTask | FutureTask | Worker | Beat) -> str:
    from tasks_app.operations import states

    if isinstance(row, Worker | Beat):
        return badge(states.of_service(row))
    if states.has_silent_worker(row):
        return format_html("{} {}", badge(states.of_task(row)), badge("silent", "worker silent"))
    if awaited := states.awaited_by(row):
        return badge("waiting", f"waiting for {awaited}")
    return badge(states.of_task(row))


@register.filter
def progress(row: Any) -> Progress | None:
    from tasks_app.operations.reading import task_rows

    return task_rows.progress_of(row)


@register.filter
def outcome(run: TaskRun) -> str:
    """How an attempt ended, and what has been done about it."""
    status = badge(run.status, run.get_status_display().lower())
    if run.retried_as:
        link = url_of("workertask", run.retried_as)
        return format_html('{} <a class="nowrap" href="{}">retried as #{}</a>', status, link, run.retried_as)
    remark = "dismissed" if run.dismissed_at else "" if run.final else "not its last"
    return format_html('{} <span class="muted nowrap">{}</span>', status, remark) if remark else status


@register.filter
def arguments(call: Call) -> Any:
    return named(call.type, call.data)


@register.filter
def shown_arguments(call: Any) -> Any:
    return shown(call.type, call.data, call.headers)


@register.filter
def pretty(value: Any, arguments: Any = None) -> str:
    """JSON to read, with its own secrets masked, and those of the arguments that it came from."""
    shown = json.dumps(masked(readable(value)), indent=2, ensure_ascii=False)
    return masked_repeats(shown, as_json([value, arguments]))


@register.filter
def unless_encrypted(log: str) -> str | None:
    return encryption.shown(log)


@register.filter
def scrubbed(text: str, arguments: Any = None) -> str:
    """An error or output, without the secrets that it repeats."""
    return masked_text(text, as_json(arguments))


@register.filter
def url(row: Model) -> str:
    return reverse(f"admin:{row._meta.app_label}_{row._meta.model_name}_change", args=[row.pk])
