"""Tasks that wait or run, tasks for later, and the history of their attempts."""

from typing import Any

from django.contrib import admin, messages
from django.db import transaction
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html

from tasks_app.admin.base import BelfryAdmin, Context, offer
from tasks_app.admin.columns import brief, column, narrowing
from tasks_app.admin.forms.tasks import EnqueueForm
from tasks_app.admin.guard import require
from tasks_app.admin.lists import Choice, Filter, as_id, as_time, linked
from tasks_app.admin.task_types import task_types
from tasks_app.admin.triage import all_tasks, failure_groups
from tasks_app.celery.controlling.retrying import has_followers
from tasks_app.celery.messages import canvas_id_in
from tasks_app.core.masking import SHOWN_HEADER
from tasks_app.core.notation import parse_id
from tasks_app.exceptions import BelfryError
from tasks_app.models import FutureTask, RunStatus, TaskRun, WorkerTask
from tasks_app.models.canvases import CanvasPart
from tasks_app.models.runs import FAILURES
from tasks_app.models.tasks import BATCH
from tasks_app.operations import states, wording
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import actions, starts
from tasks_app.operations.monitoring import diagnosis, failures
from tasks_app.operations.reading import job_rows, search, task_rows
from tasks_app.operations.reading.search import Found, Position
from tasks_app.operations.reading.task_rows import TaskRow
from tasks_app.templatetags.belfry_admin import duration, outcome, state, url_of, when

ATTEMPTS_SHOWN = 50
BY_CALL: list[Any] = [
    linked("queue"),
    linked("type"),
    linked("name"),
    linked("batch", "owner_id", read=as_id, owner_kind=BATCH),
    # By its parts, since a canvas does not own those that are members of a batch.
    linked(
        "canvas",
        "external_id__in",
        read=lambda text: CanvasPart.objects.filter(canvas=as_id(text)).values("external_id"),
        show=lambda request, _: request.GET["canvas"],
    ),
]
OWNER_PAGES = {"job": "jobrun", "workflow": "workflowrun", BATCH: "taskbatch"}


class State(Choice):
    title = parameter_name = "state"
    is_indexed = True
    conditions = states.DUE_TASKS


class Outcome(Choice):
    title = parameter_name = "outcome"
    conditions = states.TASK_RUNS

    @property
    def is_indexed(self) -> bool:
        return self.value() in ("failures", "open")

    @property
    def searched(self) -> int:
        return search.SEARCHED_FAILURES if self.is_indexed else super().searched


class Like(Filter):
    title, parameter_name = "error", "like"
    is_indexed = True

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(value, "Those of one group")] if (value := self.value()) else []

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset & failures.like(parse_id(self.value() or "") or 0)


@admin.display(description="task")
def number(row: TaskRow) -> str:
    return f"#{task_rows.id_of(row)}"


@admin.display(description="type")
def type_and_name(row: Any) -> str:
    name, tenant = narrowing("name")(row) if row.name else "", f" ({row.tenant})" if row.tenant else ""
    below = format_html('<br><span class="muted">{}{}</span>', name, tenant) if name or tenant else ""
    return format_html("{}{}", narrowing("type")(row), below)


@admin.display
def arguments(row: Any) -> str:
    error = brief(row.error) if isinstance(row, TaskRun) else ""
    below = format_html('<br><span class="error-text">{}</span>', error) if error else ""
    return format_html("<code>{}</code>{}", row.arguments, below)


class TaskPages(BelfryAdmin):
    """A task has one id in three tables, and the same page in each."""

    detail_template = "task.html"
    list_defer: tuple[str, ...] = ("data", "headers")
    search_fields = ["type", "name"]
    search_help_text = "Words of its type, name, queue, arguments or error, or an id such as #77."

    def look_up(self, rows: QuerySet[Any], text: str) -> QuerySet[Any] | None:
        return search.tasks_by_id(rows, text)

    def search(self, request: HttpRequest, rows: QuerySet[Any], text: str) -> Found:
        return search.tasks(rows, text, self.scan_by or "id", search.MOST_FOUND)

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        task_rows.describe_calls(rows)
        states.note_silent_workers(rows)
        job_rows.note_tenants(rows)

    def details(self, request: HttpRequest, row: TaskRow) -> Context:
        """Whichever attempt led here, the page is about the task as it stands."""
        task_id = task_rows.id_of(row)
        latest = task_rows.latest(task_id) or row
        live = None if isinstance(latest, TaskRun) else latest
        page: Any = self.admin_site.get_model_admin(type(latest))
        owner_page = OWNER_PAGES.get(row.owner_kind or "")
        return {
            "title": f"{row.type} #{task_id}",
            "buttons": page.buttons(request, latest),
            "attempts": task_rows.attempts(task_id, ATTEMPTS_SHOWN),
            "live": live,
            "obstacles": diagnosis.of_task(live),
            "options": wording.options(
                {"queue": row.queue} | row.options if isinstance(row.options, dict) else {}
            ),
            "owner_url": owner_page and url_of(owner_page, row.owner_id),
            "canvas_url": (canvas_id := canvas_id_in(row.headers)) and url_of("taskcanvas", canvas_id),
            "to_copy": page.has_operate_permission(request) and _may_copy(request, latest) and latest,
        }


def _may_copy(request: HttpRequest, row: TaskRow) -> bool:
    is_open = isinstance(row, TaskRun) and _can_be_copied(row) and not row.retried_as
    return is_open and access.may_enqueue(request.user, row.type)


def _can_be_copied(run: TaskRun) -> bool:
    """A copy cannot stand for a step or a batch's member, nor show arguments that were hidden."""
    is_hidden = run.is_encrypted or SHOWN_HEADER in (run.headers or {})
    return run.owner_kind not in OWNER_PAGES and not is_hidden


def _enqueue(request: HttpRequest, form: EnqueueForm, earlier: TaskRun | None) -> WorkerTask:
    """A copy of a task that did not succeed takes its place. Any other stands alone."""
    arguments = form.cleaned_data["arguments"]
    failed = (
        earlier if earlier and earlier.final and earlier.status in (*FAILURES, RunStatus.CANCELLED) else None
    )
    if failed and has_followers(failed):
        return actions.retry_edited(request.user, failed, form.task().call_for(arguments))
    with transaction.atomic():
        task = starts.enqueue(request.user, form.task(), arguments)
        if failed:
            actions.retry_as(request.user, failed, task)
    return task


class LiveTaskPages(TaskPages):
    cancel = offer(actions.cancel_tasks, confirm=True)
    actions = ["cancel"]
    gone_text = "over already"
    list_filter = BY_CALL
    scan_by = "id"

    def rows(self, request: HttpRequest, ids: list[int]) -> list[Any]:
        """A task that was selected is meant, whichever table it has gone to since."""
        return task_rows.live_tasks(ids)

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return super().change_view(request, object_id, *args, **kwargs)
        except Http404:
            if (task_id := parse_id(object_id)) and (row := task_rows.latest(task_id)):
                return HttpResponseRedirect(url_of(str(row._meta.model_name), row.pk))
            raise


class WorkerTaskAdmin(LiveTaskPages):
    empty_text = "No task is waiting or running."
    list_defer = ("data", "headers", "output", "log")
    list_display = [
        *(number, state, type_and_name, arguments, narrowing("queue"), "priority", "attempt"),
        column("due_time", "due", when),
        column("lock_time", "taken", when),
    ]
    list_filter = [State, *BY_CALL, linked("worker")]
    list_title = "Tasks that wait or run"
    ordering = ["-id"]

    all_tasks_view = all_tasks

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_operate_permission(request)

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        require(self.has_add_permission(request))
        like = request.GET.get("like")
        earlier = TaskRunAdmin(TaskRun, self.admin_site).find(request, like) if like else None
        earlier = earlier if earlier and _can_be_copied(earlier) else None
        form = EnqueueForm(request, earlier)
        if form.is_valid() and form.options.is_valid():
            try:
                task = _enqueue(request, form, earlier)
            except BelfryError as refusal:
                form.add_error(None, str(refusal))
            else:
                messages.success(request, f"Enqueued “{task}”.")
                return HttpResponseRedirect(url_of("workertask", task.pk))
        context = {
            "title": f"Edit and enqueue {earlier.type} #{earlier.task_id}" if earlier else "Enqueue a task",
            "form": form,
            "task_types": access.suggested_types(request.user),
        }
        return self.page(request, "enqueue.html", context)


class FutureTaskAdmin(LiveTaskPages):
    run_now = offer(actions.hasten_tasks)
    actions = ["run_now", "cancel"]
    empty_text = "No task is waiting for its time or for another attempt."
    list_display = [
        *(number, state, type_and_name, arguments, narrowing("queue"), "attempt"),
        column("execution_time", "due", when),
    ]
    list_filter = [*BY_CALL, linked("from", "execution_time__gte", read=as_time, indexed=True)]
    list_title = "Tasks for later"
    ordering = ["execution_time"]

    def onward_from(self, row: FutureTask) -> tuple[str, Position]:
        return "from", row.execution_time


class TaskRunAdmin(TaskPages):
    retry = offer(actions.retry_tasks)
    dismiss = offer(actions.dismiss_failures)
    actions = ["retry", "dismiss"]
    action_fields = (
        *("type", "task_id", "attempt", "status", "final"),
        *("owner_kind", "owner_step", "retried_as", "dismissed_at"),
    )
    empty_text = "No task has run yet."
    list_defer = ("data", "headers", "options", "result", "traceback", "output", "log", "external_result")
    list_display = [
        *(number, outcome, type_and_name, arguments, narrowing("queue"), "attempt"),
        column("finished_at", "finished", when),
        column("duration", "duration", duration),
    ]
    list_filter = [Outcome, Like, *BY_CALL, linked("since", "finished_at__gte", read=as_time, indexed=True)]
    list_title = "Attempts that have ended"
    ordering = ["-finished_at", "-id"]
    scan_by = "finished_at"

    failures_view = failure_groups
    types_view = task_types
