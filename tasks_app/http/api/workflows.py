"""The runs of workflows, and their events."""

import json
from datetime import datetime
from typing import Annotated, Any, Literal

from django.db.models import Q
from ninja import Path, Query, Router, Status
from pydantic import Field, StrictInt

from tasks_app import models
from tasks_app.core import codec, masking, typed_arguments
from tasks_app.exceptions import InvalidInput, NotFound
from tasks_app.http.api import base
from tasks_app.http.api.base import IdempotencyKey, Input, Label, Output, Page, Paging, Request
from tasks_app.http.api.errors import blaming, or_refusal
from tasks_app.http.api.tasks import ATTEMPTS_SHOWN, Attempt
from tasks_app.models.workflows import WORKFLOW
from tasks_app.operations import states
from tasks_app.operations.accounts import access
from tasks_app.operations.acting import actions, starts
from tasks_app.operations.acting.bulk_action import Action
from tasks_app.operations.monitoring import diagnosis
from tasks_app.operations.reading import recorded_steps, task_rows
from tasks_app.operations.reading.paging import Source
from tasks_app.workflows import Workflow, messages, undoing
from tasks_app.workflows.running import restarting
from tasks_app.workflows.storage import store

RunId = Annotated[str, Path(max_length=32, pattern=base.ONE_LINE)]

STEPS_SHOWN = 100

router = Router(tags=["workflows"])


class WorkflowRunSummary(Output):
    id: str
    key: str | None = Field(description="What it was started with, masked. Null for an encrypted run.")
    workflow: str
    status: str
    step: str
    waits_for: str
    deadline: datetime | None
    created_at: datetime
    updated_at: datetime
    finished_at: datetime | None


class RecordedStep(Output):
    name: str
    number: int
    status: str
    began_at: datetime
    seconds: float | None
    result: Any
    error: str
    batch_id: int | None = Field(description="The batch of its children, for `flow.call` and `flow.map`.")
    child_runs: list[str] = Field(
        description=f"The first {recorded_steps.CHILDREN_SHOWN} that are workflows."
    )


class WorkflowRun(WorkflowRunSummary):
    options: Any
    result: Any
    error: str
    undo: Literal["complete", "failed"] | None = Field(
        description="For a run that is over, and was being undone."
    )
    obstacles: list[str]
    attempts: list[Attempt] = Field(description=f"The last {ATTEMPTS_SHOWN} at its steps, oldest first.")
    recorded_steps: list[RecordedStep] = Field(description=f"A function's last {STEPS_SHOWN}, oldest first.")


class Event(Output):
    name: str
    event_id: str
    data: Any
    received_at: datetime
    used: bool


class Delivery(Output):
    delivered: bool = Field(description="False if the event has come before, or the run is done.")


class WorkflowRunFilters(Paging):
    workflow: Label | None = None
    key: Label | None = Field(None, description="What a run of `workflow` was started with.")
    status: Literal["unfinished", "waiting", "done", "failed", "cancelled"] | None = None


class NewRun(Input):
    workflow: Label
    options: codec.Object = {}
    key: Label | StrictInt | None = Field(None, description="A key starts only one run.")


class NewEvent(Input):
    name: Label
    data: Any = None
    event_id: Label | StrictInt | None = Field(None, description="By default, its data identifies an event.")


@router.post("/workflow-runs", response=or_refusal(WorkflowRun, 200, 201))
def start_workflow(request: Request, body: NewRun, key: IdempotencyKey = None) -> Status[WorkflowRun]:
    user = base.operator(request, models.WorkflowRun)

    def start() -> int:
        with blaming("workflow", NotFound):
            workflow = Workflow.named(body.workflow)
        with blaming("options"):
            options = typed_arguments.fitted_arguments(workflow.task.task_type, body.options)
            return starts.start_workflow(user, workflow, options, body.key, base.VIA).pk

    runs = models.WorkflowRun.objects.all()
    return base.once(
        request, key, ["start", body.model_dump()], start, lambda pk: _details(base.find(user, runs, pk=pk))
    )


@router.get("/workflow-runs", response=or_refusal(Page[WorkflowRunSummary]))
def list_workflow_runs(request: Request, query: Query[WorkflowRunFilters]) -> Page[WorkflowRunSummary]:
    base.viewer(request, models.WorkflowRun)
    found = models.WorkflowRun.objects.all()
    if query.key:
        with blaming("key"):
            if not query.workflow:
                raise InvalidInput("A key belongs to a workflow, so give that too.")
            found = found.filter(key=Workflow.id_for(query.workflow, query.key))
    wanted = query.equal("workflow") & (states.WORKFLOW_RUNS[query.status].rows if query.status else Q())
    rows, rest = query.rows(
        Source(found, wanted), models.WorkflowRun.objects.defer("message", "steps_ahead", "undo")
    )
    return Page[WorkflowRunSummary](
        items=[WorkflowRunSummary.of(run, id=run.key, key=run.given_key) for run in rows], next=rest
    )


@router.get("/workflow-runs/{id}", response=or_refusal(WorkflowRun))
def read_workflow_run(request: Request, id: RunId) -> WorkflowRun:
    return _details(_find(base.viewer(request, models.WorkflowRun), id))


@router.post("/workflow-runs/{id}/cancel", response=or_refusal(WorkflowRun))
def cancel_workflow_run(request: Request, id: RunId) -> WorkflowRun:
    return _act(request, id, actions.cancel_workflow_runs)


@router.post("/workflow-runs/{id}/resume", response=or_refusal(WorkflowRun))
def resume_workflow_run(request: Request, id: RunId) -> WorkflowRun:
    """Take up a failed or cancelled run at the step where it ended. An undone one repeats those steps."""
    return _act(request, id, actions.resume_workflow_runs)


@router.post("/workflow-runs/{id}/start-again", response=or_refusal(WorkflowRun))
def restart_workflow_run(request: Request, id: RunId) -> WorkflowRun:
    """For a run that can never resume: start another with the same options, and return that."""
    user = base.operator(request, models.WorkflowRun)
    base.act(user, actions.restart_workflow_runs, run := _find(user, id))
    return _details(_find(user, restarting.next_id(run)))


@router.post("/workflow-runs/{id}/events", response=or_refusal(Delivery))
def send_event(request: Request, id: RunId, body: NewEvent) -> Delivery:
    """The event is kept until the run waits for it."""
    user = base.operator(request, models.WorkflowRun)
    run = _find(user, id)
    with blaming("data"):
        codec.encode(body.data, "event")
    with blaming("name"):
        return Delivery(delivered=starts.send_event(user, run, body.name, body.data, body.event_id, base.VIA))


@router.get("/workflow-runs/{id}/events", response=or_refusal(Page[Event]))
def list_events(request: Request, id: RunId, query: Query[Paging]) -> Page[Event]:
    events = _find(base.viewer(request, models.WorkflowRun), id).events.all()
    rows, rest = query.rows(Source(events), events)
    return Page[Event](
        items=[Event.of(each, data=masking.masked_value(each.data)) for each in rows], next=rest
    )


def _find(user: access.User, run_id: str) -> models.WorkflowRun:
    """Should several stores have the id, it is that of the default one."""
    runs = models.WorkflowRun.objects.alias(is_other=~Q(store=store.default())).order_by("is_other", "id")
    return base.find(user, runs, key=run_id)


def _act(request: Request, run_id: str, action: Action[models.WorkflowRun]) -> WorkflowRun:
    user = base.operator(request, models.WorkflowRun)
    base.act(user, action, _find(user, run_id))
    return _details(_find(user, run_id))


def _details(run: models.WorkflowRun) -> WorkflowRun:
    live, message = task_rows.live_step(WORKFLOW, run.pk), masking.masked_value(run.message)
    return WorkflowRun.of(
        run,
        id=run.key,
        key=run.given_key,
        undo="failed" if undoing.has_failed(run) else "complete" if undoing.is_complete(run) else None,
        options=messages.part(messages.part(message, "data"), "options"),
        result=messages.result(message),
        error=masking.masked_text(run.error, json.dumps(run.message)),
        obstacles=diagnosis.of_task(live),
        attempts=[*map(Attempt.masked, task_rows.attempts_of_run(run, ATTEMPTS_SHOWN))],
        recorded_steps=[
            RecordedStep.of(step, child_runs=[child.key for child in step.children])
            for step in recorded_steps.of_run(run, STEPS_SHOWN)
        ],
    )
