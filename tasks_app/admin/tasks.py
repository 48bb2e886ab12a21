"""Tasks that wait or run, tasks for later, and the history of their attempts."""

from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.models import ADDITION
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect

from tasks_app.admin.base import BelfryAdmin, Context, offer
from tasks_app.admin.columns import brief, column, narrowing
from tasks_app.admin.forms.tasks import EnqueueForm
from tasks_app.admin.lists import Choice, as_id, as_time, linked
from tasks_app.core.masking import named
from tasks_app.core.notation import parse_id
from tasks_app.engine import control
from tasks_app.exceptions import BelfryError
from tasks_app.models import FutureTask, RecurrentTask, TaskRun, WorkerTask
from tasks_app.models.tasks import BATCH
from tasks_app.operations import access, action_log, actions, diagnosis, lists, states
from tasks_app.templatetags.belfry_admin import badge, duration, scrubbed, state, url_of, when

ATTEMPTS_SHOWN = 50
BY_CALL: list[Any] = [
    linked("queue"),
    linked("type"),
    linked("name"),
    linked("batch", "owner_id", read=as_id, owner_kind=BATCH),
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
        return self.value() == "failures"


class TaskPages(BelfryAdmin):
    """A task has one id in three tables, and the same page in each."""

    detail_template = "task.html"
    id_field = "id"
    list_defer: tuple[str, ...] = ("data",)
    search_fields = ["type", "name"]
    search_help_text = "A task's id, Celery's id for it, or part of its type or name."

    def is_indexed_search(self, term: str) -> bool:
        return parse_id(term) is not None

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        if self.is_indexed_search(search_term):
            by_id = Q(**{self.id_field: parse_id(search_term)}) | Q(external_id=search_term.strip())
            return queryset.filter(by_id), False
        if search_term and (calls := queryset.filter(external_id=search_term.strip())).exists():
            return calls, False
        return super().get_search_results(request, queryset, search_term)

    def details(self, request: HttpRequest, row: Any) -> Context:
        task_id = getattr(row, self.id_field)
        live = control.live_task(task_id)
        owner_page = OWNER_PAGES.get(row.owner_kind)
        may_enqueue = self.has_operate_permission(request) and access.may_enqueue(request.user, row.type)
        return {
            "title": f"{row.type} #{task_id}",
            "attempts": lists.attempts_of_task(task_id, ATTEMPTS_SHOWN),
            "live": live,
            "obstacles": list(diagnosis.of_task(live)) if live else [],
            "owner_url": owner_page and url_of(owner_page, row.owner_id),
            "may_copy": may_enqueue and isinstance(row, TaskRun) and row.owner_step is None,
        }


class LiveTaskPages(TaskPages):
    cancel = offer(actions.cancel_tasks, confirm=True)
    actions = ["cancel"]
    list_filter = BY_CALL

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return super().change_view(request, object_id, *args, **kwargs)
        except Http404:
            if (task_id := parse_id(object_id)) and (row := lists.latest_of_task(task_id)):
                return HttpResponseRedirect(url_of(str(row._meta.model_name), row.pk))
            raise


@admin.register(WorkerTask)
class WorkerTaskAdmin(LiveTaskPages):
    empty_text = "No task is waiting or running. Those that have ended are under Task runs."
    list_defer = ("data", "output", "log")
    list_display = [
        *("id", state, narrowing("type"), narrowing("name"), narrowing("queue"), "priority", "attempt"),
        column("due_time", "due", when),
        column("lock_time", "taken", when),
    ]
    list_filter = [State, *BY_CALL, linked("worker")]
    ordering = ["-id"]
    scan_by = "id"

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_operate_permission(request)

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        like = request.GET.get("like")
        earlier = TaskRunAdmin(TaskRun, self.admin_site).find(request, like) if like else None
        form = EnqueueForm(request, earlier)
        if form.is_valid() and form.options.is_valid():
            try:
                task = form.enqueue()
            except BelfryError as refusal:
                form.add_error(None, str(refusal))
            else:
                action_log.record(request.user, [task], "Enqueued.", ADDITION)
                messages.success(request, f"Enqueued “{task}”.")
                return HttpResponseRedirect(url_of("workertask", task.pk))
        context = {
            "title": "Enqueue a task",
            "form": form,
            "task_types": access.suggested_types(request.user),
        }
        return self.page(request, "enqueue.html", context)


@admin.register(FutureTask)
class FutureTaskAdmin(LiveTaskPages):
    empty_text = "No task is waiting for its time or for another attempt."
    list_display = [
        *("id", state, narrowing("type"), narrowing("name"), narrowing("queue"), "attempt"),
        column("execution_time", "due", when),
    ]
    ordering = ["-id"]
    scan_by = "id"


@admin.register(TaskRun)
class TaskRunAdmin(TaskPages):
    retry = offer(actions.retry_tasks)
    actions = ["retry"]
    empty_text = "No task has run yet."
    id_field = "task_id"
    list_defer = ("data", "result", "traceback", "output", "log")
    list_display = [
        column("task_id", "task", str),
        *("outcome", narrowing("type"), narrowing("name"), narrowing("queue"), "attempt"),
        column("finished_at", "finished", when),
        column("duration", "duration", duration),
        column("error", "error", brief),
    ]
    list_filter = [Outcome, *BY_CALL, linked("since", "finished_at__gte", read=as_time, indexed=True)]
    ordering = ["-finished_at", "-id"]
    scan_by = "finished_at"

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        """The first release stored an error with the secrets that its task got by position."""
        failed = {run.pk: run for run in rows if run.error}
        positional = TaskRun.objects.filter(pk__in=failed, data__contains='"args"')
        for pk, task_type, data in positional.values_list("pk", "type", "data"):
            failed[pk].error = scrubbed(failed[pk].error, named(task_type, data))

    @admin.display
    def outcome(self, run: TaskRun) -> str:
        return badge(run.status, run.get_status_display().lower())


@admin.register(RecurrentTask)
class RecurrentTaskAdmin(BelfryAdmin):
    empty_text = "Nothing is scheduled."
    list_display = [
        *("name", "type"),
        column("last_execution_time", "last slot", when),
        column("next_execution_time", "next slot", when),
    ]
    list_display_links = None
    ordering = ["next_execution_time", "id"]
    search_fields = ["name"]
