"""The runs of workflows: each one's document, what it waits for, and how it got there."""

from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.html import format_html

from tasks_app.admin.base import BelfryAdmin, Buttons, Context, offer
from tasks_app.admin.columns import brief, column, narrowing
from tasks_app.admin.lists import Choice, linked
from tasks_app.batches.members import WAITER
from tasks_app.exceptions import NotFound
from tasks_app.models import FutureTask, TaskRun, WorkerTask, WorkflowEvent, WorkflowRun
from tasks_app.models.tasks import Call
from tasks_app.models.workflows import WORKFLOW
from tasks_app.operations import states
from tasks_app.operations.acting import actions
from tasks_app.operations.monitoring import diagnosis
from tasks_app.operations.reading import job_timeline, recorded_steps, search, task_rows
from tasks_app.templatetags.belfry_admin import NOTHING, badge, url_of, when
from tasks_app.workflows import handle, messages, recorded, steps, undoing
from tasks_app.workflows.running import control, restarting
from tasks_app.workflows.storage import locks

ENTRIES_SHOWN = 100
Status = WorkflowRun.Status
TONES: dict[str, str] = {
    Status.PENDING: "running",
    Status.UNDOING: "cancelling",
    Status.DONE: "succeeded",
    Status.FAILED: "failed",
    Status.CANCELLED: "cancelled",
}


class FlowState(Choice):
    title = parameter_name = "status"
    conditions = states.WORKFLOW_RUNS


def status(run: WorkflowRun) -> str:
    own = badge("waiting") if run.waits_for else badge(TONES.get(run.status, "waiting"), run.status)
    if undoing.has_failed(run):
        return format_html("{} {}", own, badge("failed", "undo failed"))
    return format_html("{} {}", own, badge("cancelled", "undone")) if undoing.is_complete(run) else own


class WorkflowRunAdmin(BelfryAdmin):
    resume = offer(actions.resume_workflow_runs)
    cancel = offer(actions.cancel_workflow_runs, confirm=True)
    start_again = offer(actions.restart_workflow_runs, confirm=True)
    actions = ["resume", "start_again", "cancel"]
    action_fields = ("key", "given_key", "workflow", "status", "finished_at", "emptied_at")
    detail_template = "workflow_run.html"
    empty_text = "No workflow has been started yet."
    list_defer = ("message",)
    list_display = [
        column("key", "run", lambda key: key[:12]),
        column("given_key", "key", lambda key: brief(key) if key else NOTHING),
        status,
        narrowing("workflow"),
        column("step", "step", lambda step: step or NOTHING),
        column("waits_for", "waits for", lambda event: event or NOTHING),
        column("deadline", "deadline", when),
        column("updated_at", "updated", when),
    ]
    list_filter = [FlowState, linked("workflow")]
    ordering = ["-id"]
    scan_by = "id"
    search_fields = ["workflow", "given_key", "^key"]
    search_help_text = (
        "The key that a run was started with, its id or the beginning of that, or its workflow."
    )

    def look_up(self, rows: QuerySet[Any], text: str) -> QuerySet[Any] | None:
        return search.workflow_runs_by_key(rows, text)

    def buttons(self, request: HttpRequest, run: WorkflowRun) -> Buttons:
        buttons = super().buttons(request, run)
        # These take queries, which the actions' own objections could not afford for each of 10,000 rows.
        if "resume" in buttons.labels and (locks.who_has_lock(run) or control.why_never_resumable(run)):
            del buttons.labels["resume"]
        if "start_again" in buttons.labels and restarting.why_not(run):
            del buttons.labels["start_again"]
        return buttons

    def prepare(self, request: HttpRequest, rows: list[Any]) -> None:
        """The list leaves documents out, but it may take a run's document to say whether it is undone."""
        by_id = {run.pk: run for run in rows if run.finished_at and undoing.has_begun(run)}
        for pk, message in WorkflowRun.objects.filter(pk__in=by_id).values_list("pk", "message"):
            by_id[pk].message = message

    def details(self, request: HttpRequest, run: WorkflowRun) -> Context:
        live = task_rows.live_step(WORKFLOW, run.pk)
        is_unsuccessful = run.status in (Status.FAILED, Status.CANCELLED)
        return {
            "status": status(run),
            "is_function": recorded.is_function(run),
            "awaits_batch": not (run.finished_at or undoing.has_begun(run)),
            "undo": undoing.record_of(run),
            "undo_failed": undoing.has_failed(run),
            "refusal": is_unsuccessful and control.why_never_resumable(run),
            "successor": is_unsuccessful and restarting.successor_of(run),
            "batch_url": (batch_id := run.meta.get("wait_batch")) and url_of("taskbatch", batch_id),
            "live": live,
            "holder": locks.who_has_lock(run),
            "obstacles": diagnosis.of_task(live),
            "timeline": _timeline(run, live if live and not messages.is_wake(live.type) else None),
            "recorded": recorded_steps.of_run(run, ENTRIES_SHOWN),
            "entries_shown": ENTRIES_SHOWN,
            "progress": handle.progress_of(run),
        }


def _timeline(run: WorkflowRun, live: WorkerTask | FutureTask | None) -> list[Context]:
    """What has happened, in order, then what is happening, then the steps to come."""
    attempts = task_rows.attempts_of_run(run, ENTRIES_SHOWN)
    for attempt in attempts:
        # An undo and a check on a wait pass the message on, with the result of the step before them in it.
        is_step = not (attempt.type.endswith(undoing.SUFFIX) or messages.is_wake(attempt.type))
        message = messages.part(attempt.shown_result, "message")
        attempt.shown_result = messages.result(message) if is_step else None
    past: list[TaskRun | WorkflowEvent] = [*attempts, *run.events.order_by("-id")[:ENTRIES_SHOWN]]
    past.sort(key=lambda each: each.finished_at if isinstance(each, TaskRun) else each.received_at)
    entries: list[Context] = []
    for title, group in groupby([*past, live] if live else past, partial(_title, run)):
        parts = list(group)
        if not recorded.is_function(run):  # Its tasks are passes between waits, and not attempts at one step.
            job_timeline.number_across_resumes(
                [each for each in parts if not isinstance(each, WorkflowEvent)]
            )
        entries.append(
            {
                "title": title,
                "attempts": [each for each in parts if isinstance(each, TaskRun)],
                "events": [each for each in parts if isinstance(each, WorkflowEvent)],
                "live": live if parts[-1] is live else None,
            }
        )
    with suppress(NotFound):
        plan = steps.plan_of(run.workflow)
        ahead = plan.remaining(run)
        entries += [{"title": name, "is_ahead": True} for name in ahead if name != run.step]
    return entries


def _title(run: WorkflowRun, entry: Call | WorkflowEvent) -> str:
    if isinstance(entry, WorkflowEvent):
        return f"Event “{entry.name}”"
    if messages.is_wake(entry.type):
        return "Check on the wait"
    if entry.type == WAITER:
        return "Wait for a batch"
    step = entry.data.get("step") if isinstance(entry.data, dict) else None
    # The data of an encrypted run cannot be read here, but the type names the step too.
    name = step or entry.type.removeprefix(f"workflow.{run.workflow}.").removesuffix(undoing.SUFFIX)
    return f"Undo {name}" if entry.type.endswith(undoing.SUFFIX) else str(name)
