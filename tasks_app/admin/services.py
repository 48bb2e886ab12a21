"""Queues, workers and beats, and the switches that hold work back."""

from datetime import timedelta
from typing import Any

from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from tasks_app import conf
from tasks_app.admin import traffic
from tasks_app.admin.base import BelfryAdmin, back, log
from tasks_app.admin.columns import column, list_url
from tasks_app.engine import queues, recurrence
from tasks_app.exceptions import BelfryError, InvalidInput, WrongState
from tasks_app.jobs.fields import username
from tasks_app.models import Beat, Queue, Worker, WorkerTask
from tasks_app.models.tasks import RUNNING
from tasks_app.operations import clock
from tasks_app.templatetags.belfry_admin import badge, when


@admin.register(Queue)
class QueueAdmin(BelfryAdmin):
    """A queue needs no row to exist, so this list is drawn from the tasks and the workers."""

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        if request.method == "POST":
            return self._switch(request)
        if not self.has_view_permission(request):
            raise PermissionDenied
        since = clock.now() - timedelta(days=1)
        context = {
            "title": "Queues",
            "queues": traffic.queue_states(since),
            "since": since.isoformat(),
            "suspension": recurrence.suspension(),
            "may_switch": self.has_operate_permission(request),
        }
        return self.page(request, "queues.html", context)

    def _switch(self, request: HttpRequest) -> HttpResponse:
        if not self.has_operate_permission(request):
            raise PermissionDenied
        try:
            row, done = _flip(request.POST.get("switch"), request.POST.get("queue", "").strip(), request.user)
        except BelfryError as refusal:
            messages.warning(request, str(refusal))
        else:
            log(request, [row], done)
            messages.success(request, done)
        return back(request)


def _flip(switch: str | None, queue: str, user: Any) -> tuple[Any, str]:
    match switch:
        case "pause":
            queues.pause(queue)
            return Queue(queue), f"Paused the queue “{queue}”. Tasks that are running will finish."
        case "unpause":
            queues.resume(queue)
            return Queue(queue), f"Resumed the queue “{queue}”."
        case "suspend":
            if not recurrence.suspend(username(user)) or not (suspension := recurrence.suspension()):
                raise WrongState("The scheduler is suspended already.")
            return suspension, "Suspended the scheduler."
        case "resume":
            if not (suspension := recurrence.suspension()) or not recurrence.resume():
                raise WrongState("The scheduler is not suspended.")
            return suspension, "Resumed the scheduler."
    raise InvalidInput(f"There is no switch {switch!r}.")


def state(service: Worker | Beat) -> str:
    silence = (clock.now() - service.last_seen).total_seconds()
    return badge("alive" if silence <= conf.LOCK_TIMEOUT.value else "silent")


def count_tasks(workers: list[Any]) -> None:
    """Give each worker the number of `tasks` that it holds."""
    held = dict(WorkerTask.objects.filter(RUNNING).values_list("worker").annotate(Count("id")))
    for worker in workers:
        worker.tasks = held.get(worker.pk, 0)


@admin.register(Beat)
class BeatAdmin(BelfryAdmin):
    empty_text = "No beat is running, so no schedule fires. Start one with “celery beat” or “manage.py up”."
    list_display = [
        *("host", "pid", state),
        column("started_at", "started", when),
        column("last_seen", "last sign of life", when),
    ]
    list_display_links = None
    ordering = ["host", "id"]


@admin.register(Worker)
class WorkerAdmin(BeatAdmin):
    empty_text = "No worker is running, so no task runs. Start one with “celery worker” or “manage.py up”."
    list_display = [*BeatAdmin.list_display, "serves", column("concurrency", "processes", str), "tasks_held"]

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        count_tasks(rows)

    @admin.display
    def serves(self, worker: Worker) -> str:
        exceptions = f" but {', '.join(worker.excluded_queues)}" if worker.excluded_queues else ""
        return (", ".join(worker.queues) or "every queue") + exceptions

    @admin.display
    def tasks_held(self, worker: Any) -> str:
        url = list_url("workertask", state="running", worker=worker.pk)
        return format_html('<a href="{}">{}</a>', url, worker.tasks)
