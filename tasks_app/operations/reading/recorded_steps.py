"""The steps that a workflow's function has recorded, as pages and the API show them."""

import json
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from tasks_app.core import masking
from tasks_app.models import RecordedStep, WorkflowRun
from tasks_app.models.tasks import BATCH
from tasks_app.workflows import as_task, recorded
from tasks_app.workflows.messages import CALL_SUFFIX

CHILDREN_SHOWN = 10

Kind, Status = RecordedStep.Kind, RecordedStep.Status


@dataclass
class ShownStep:
    name: str
    number: int
    status: str
    began_at: datetime
    seconds: float | None
    result: object
    error: str
    traceback: str
    batch_id: int | None
    children: list[WorkflowRun] = field(default_factory=list)


def of_run(run: WorkflowRun, count: int) -> list[ShownStep]:
    """The last steps, masked, the oldest first."""
    if not recorded.is_function(run):
        return []
    secrets = json.dumps(run.message)
    steps = [_shown(step, run, secrets) for step in list(run.recorded_steps.order_by("-id")[:count])[::-1]]
    parents = {
        as_task.run_key(step.name, BATCH, step.batch_id, number, 0): step
        for step in steps
        if step.batch_id and step.name.endswith(CALL_SUFFIX)
        for number in range(CHILDREN_SHOWN)
    }
    for child in WorkflowRun.objects.filter(key__in=parents).defer("message").order_by("id"):
        parents[child.key].children.append(child)
    return steps


def _shown(step: RecordedStep, run: WorkflowRun, secrets: str) -> ShownStep:
    is_over = step.status in (Status.SUCCEEDED, Status.FAILED, Status.FATAL)
    waited = (step.updated_at - step.created_at).total_seconds()
    seconds = waited if step.duration is None else step.duration
    # A step that ran is written when it ends, unless its start had to be on record too.
    began_at = (
        min(step.created_at, step.updated_at - timedelta(seconds=seconds)) if is_over else step.created_at
    )
    status = {Status.FATAL.value: "failed", Status.STARTED.value: "running"}.get(step.status, step.status)
    awaited_batch = run.meta.get("wait_batch") if step.status == Status.WAITING else None
    return ShownStep(
        name=step.name,
        number=step.number,
        status="stopped" if run.finished_at and not is_over else status,
        began_at=began_at,
        seconds=seconds if is_over else None,
        result=masking.masked_value(step.result, secrets),
        error=masking.masked_text(": ".join(filter(None, [step.error_name, step.error])), secrets),
        traceback=masking.masked_text(step.traceback, secrets),
        batch_id=step.batch_id or (awaited_batch if step.kind in (Kind.CALL, Kind.MAP) else None),
    )
