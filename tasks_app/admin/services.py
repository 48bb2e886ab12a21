"""Queues, workers and beats, and the switches that hold work back."""

from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse, QueryDict
from django.utils.html import format_html

from tasks_app.admin.base import BelfryAdmin, Context, answer
from tasks_app.admin.columns import column
from tasks_app.admin.guard import require
from tasks_app.core.options import DEFAULT_QUEUE
from tasks_app.engine import recurrence
from tasks_app.exceptions import InvalidInput
from tasks_app.models import Worker
from tasks_app.operations import clock
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import switches
from tasks_app.operations.monitoring import counts
from tasks_app.operations.reading import job_rows
from tasks_app.templatetags.belfry_admin import NOTHING, list_url, state, when


class QueueAdmin(BelfryAdmin):
    """A queue needs no row to exist, so this list is drawn from the tasks and the workers."""

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if request.method == "POST":
            require(self.has_operate_permission(request))
            return answer(request, lambda: _flip(request.POST, request.user))
        require(self.has_view_permission(request))
        since = clock.now() - timedelta(days=1)
        context: Context = {
            "title": "Queues",
            "queues": counts.queue_states(since),
            "since": since.isoformat(),
            "suspension": recurrence.suspension(),
            "may_switch": self.has_operate_permission(request),
        }
        return self.page(request, "queues.html", context)


def _flip(posted: QueryDict, user: access.User) -> str:
    queue = posted.get("queue", "").strip()
    match switch := posted.get("switch"):
        case "pause":
            return switches.pause_queue(user, queue)
        case "unpause":
            return switches.resume_queue(user, queue)
        case "suspend":
            names = filter(None, map(str.strip, posted.get("exempt", "").split(",")))
            return switches.suspend_scheduler(user, exempt=[job_rows.job_as_typed(name) for name in names])
        case "resume":
            return switches.resume_scheduler(user)
    raise InvalidInput(f"There is no switch {switch!r}.")


class BeatAdmin(BelfryAdmin):
    empty_text = "No beat is running, so no schedule fires. Start one with “celery beat” or “manage.py up”."
    list_display = [
        *("host", "pid", state),
        column("started_at", "started", when),
        column("last_seen", "last sign of life", when),
    ]
    list_display_links = None
    ordering = ["host", "id"]


class WorkerAdmin(BeatAdmin):
    empty_text = "No worker is running, so no task runs. Start one with “celery worker” or “manage.py up”."
    list_display = [
        *BeatAdmin.list_display,
        *("serves", "celery_calls", column("concurrency", "processes", str), "tasks_held"),
    ]

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        held = counts.tasks_by_worker()
        for worker in rows:
            worker.tasks = held[worker.pk]

    @admin.display(description="takes tasks from")
    def serves(self, worker: Worker) -> str:
        if worker.is_stopping:
            return NOTHING
        exceptions = f" but {', '.join(worker.excluded_queues)}" if worker.excluded_queues else ""
        return (", ".join(worker.queues) or "every queue") + exceptions

    @admin.display(description="takes Celery's calls from")
    def celery_calls(self, worker: Worker) -> str:
        named = {DEFAULT_QUEUE, *worker.queues, *(worker.celery_queues or ())}
        return (
            ", ".join(name for name in sorted(named) if worker.would_take(name, is_celery_call=True))
            or NOTHING
        )

    @admin.display
    def tasks_held(self, worker: Any) -> str:
        url = list_url("workertask", state="running", worker=worker.pk)
        return format_html('<a href="{}">{}</a>', url, worker.tasks)
