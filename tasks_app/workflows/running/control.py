"""Resuming and cancelling runs."""

from collections.abc import Sequence

import msgspec
from django.db import transaction

from tasks_app import run_steps
from tasks_app.core import codec
from tasks_app.core.options import TaskOptions
from tasks_app.engine import control as task_control
from tasks_app.engine.tasks.new_tasks import NewTask, Owner
from tasks_app.exceptions import MissingKey, WrongState
from tasks_app.models import RunStatus, WorkflowRun
from tasks_app.models.workflows import WORKFLOW
from tasks_app.workflows import undoing
from tasks_app.workflows.messages import WAKE
from tasks_app.workflows.running.changes import RunChanges, changing_runs
from tasks_app.workflows.storage import locks
from tasks_app.workflows.storage.store import Status

STILL_HELD = "still locked, as by a step that is stopping; try again in a moment"


def resume_many(ids: Sequence[int]) -> run_steps.Refusals:
    """Like `WorkflowHandle.resume`, by primary key."""
    with changing_runs() as changes:
        runs = changes.lock(ids)
        held = locks.who_has_locks(runs)
        return run_steps.resume(
            ids, runs, lambda run: STILL_HELD if run.pk in held else _take_up(changes, run)
        )


def why_never_resumable(run: WorkflowRun) -> str | None:
    """What `resume` would refuse with however long one waited. It changes nothing."""
    if reason := run_steps.why_not_resumable(run):
        return reason
    try:
        if undoing.is_complete(run):
            undoing.first_to_repeat(run)
        elif not (run.workflow or run.meta.get("wait_for") or run.meta.get("wait_batch")):
            _last_message_again(run)
    except (WrongState, MissingKey) as refusal:
        return str(refusal).removesuffix(".")
    return None


def take_up_if_free(changes: RunChanges, run: WorkflowRun) -> str | None:
    return STILL_HELD if locks.who_has_lock(run) else _take_up(changes, run)


def _take_up(changes: RunChanges, run: WorkflowRun) -> str | None:
    """Return why not, if it cannot be. Then the run is not saved."""
    if run.emptied_at:
        return run_steps.EMPTIED
    run.message.pop("error", None)
    run.status, run.task_id = Status.PENDING.value, None
    try:
        if undoing.has_begun(run) and undoing.owed(run):
            undoing.restore_error(run)
            changes.undo(run)
        elif undoing.has_begun(run):
            undoing.rewind(run)
            changes.advance(run)
        elif run.meta.get("wait_for"):
            changes.wait(run)
        elif run.meta.get("wait_batch"):
            changes.wait_for_batch(run, retry=True)
        elif run.workflow:
            changes.advance(run)
        else:
            changes.hand_to(run, _last_message_again(run))
    except WrongState as refusal:
        return str(refusal)
    return None


def cancel_many(ids: Sequence[int]) -> set[int]:
    """Like `WorkflowHandle.cancel`, by primary key. Return those that were cancelled."""
    with transaction.atomic():
        with changing_runs() as changes:
            locked = changes.lock(ids)
            runs = [run for run in locked if not (run.finished_at or undoing.has_begun(run))]
            # Before the first undo is among them.
            at_work = task_control.owned_ids(WORKFLOW, *(run.pk for run in runs))
            for run in runs:
                changes.end(run, Status.CANCELLED)
        task_control.cancel(at_work)
    return {run.pk for run in runs}


def _last_message_again(run: WorkflowRun) -> NewTask:
    """For a job outside any workflow, the step is the message that was not handled."""
    last = run.step_runs.filter(final=True).exclude(status=RunStatus.SUCCEEDED).exclude(type=WAKE).last()
    if last is None:
        raise WrongState("part of no workflow, and no hook failed, so there is no step to resume")
    options = msgspec.convert(last.options, TaskOptions)
    return NewTask(last.type, codec.encode(last.data), options, owner=Owner(WORKFLOW, run.pk))
