"""A workflow as a task: the task starts a run, and ends as that run does.

So whatever can run a task can run a workflow, as a job's step, a batch or another workflow does. The task
holds no worker meanwhile: it sleeps as a future task, which the end of the run wakes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from django.db import transaction

from tasks_app.api.context import current_task
from tasks_app.batches import waiting
from tasks_app.core import codec, registry
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import db
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import Retry, WrongState
from tasks_app.models import RunStatus, WorkflowRun
from tasks_app.workflows import handle, messages
from tasks_app.workflows.messages import CALL_SUFFIX, CALLER
from tasks_app.workflows.running import control
from tasks_app.workflows.running.changes import changing_runs
from tasks_app.workflows.steps import Plan
from tasks_app.workflows.storage import store


class CallType(registry.TaskType):
    """It takes the workflow's arguments and gives its result, so it leaves both to the plan."""

    declares_rerun = True

    def __init__(self, plan: Plan) -> None:
        self._arguments, self._plan = plan.arguments, plan
        options = TaskOptions(queue=plan.first_queue, encrypt=plan.is_encrypted or None).replace(**plan.keep)
        super().__init__(f"workflow.{plan.name}{CALL_SUFFIX}", plan.arguments.function, options)

    @property
    def origin(self) -> str:
        return "a workflow"  # The plan has seen to it that no other has this name.

    def stored_arguments(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        return self._arguments.stored_arguments(data)

    def encode(self, data: Any) -> str:
        return self._arguments.encode(data)

    def result_in(self, stored: Any) -> Any:
        return self._arguments.result_in(stored)

    def call(self, data: codec.Object) -> Any:
        task = current_task()
        run = db.retry_through_outages(lambda: self._follow(task, data))
        if not run.finished_at:
            waiting.look_again_by_age(run.updated_at - run.created_at)
        if run.status == WorkflowRun.Status.CANCELLED:
            raise outcomes.Ended(outcomes.cancelled(task))
        if run.status != WorkflowRun.Status.DONE:
            task.failed_as_expected = True  # The run has reported its failure itself.
            outcome = outcomes.given_up(task, run.error or f"{run} failed.")
            tracebacks = run.step_runs.filter(final=True, error=run.error).values_list("traceback", flat=True)
            outcome.traceback = db.retry_through_outages(tracebacks.last) or ""
            raise outcomes.Ended(outcome)
        return handle.stored_result(run)

    def _follow(self, task: ClaimedTask, options: codec.Object) -> WorkflowRun:
        """Start the run, or take it up if this task has come in the place of one that did not succeed."""
        key, store_name = (
            run_key(task.type, task.owner_kind, task.owner_id, task.owner_step, task.id),
            store.default(),
        )
        with changing_runs() as changes:
            if not (found := changes.lock_named(store_name, key)):
                message = self._plan.first_message(options)
                self._plan.note_encryption(message, task.options.encrypt)
                message["meta"] |= {
                    CALLER: task.id,
                    **messages.from_job(task),
                }
                for run in changes.create(store_name, {key: message}):
                    changes.advance(run)
                    return run
                raise Retry(1)  # A worker that has lost this task's lock has just started it.
            [run] = found
            if run.meta.get(CALLER) != task.id and run.status != WorkflowRun.Status.DONE:
                refusal = control.take_up_if_free(changes, run) if run.finished_at else None
                if refusal == control.STILL_HELD:
                    raise Retry(1)
                if refusal:
                    raise WrongState(f"{run} cannot resume: {refusal}.")
                run.meta[CALLER] = task.id
                changes.touch(run)
            run.updated_at = changes.now
        return run


def run_key(
    task_type: str, owner_kind: str | None, owner_id: int | None, step: int | None, task_id: int
) -> str:
    """A step of a job and a call of a map keep their run through a resume, although their task is new."""
    return messages.digest(task_type, *([task_id] if step is None else [owner_kind, owner_id, step]))


@owners.observer("called workflows")
def _cancel_with_their_tasks(endings: Sequence[Outcome]) -> list[Outcome]:
    """A run ends with the task that stands for it, in the same transaction."""
    by_key = {
        run_key(task.type, task.owner_kind, task.owner_id, task.owner_step, task.id): ending
        for ending in endings
        if ending.status is not RunStatus.SUCCEEDED and (task := ending.task).type.endswith(CALL_SUFFIX)
    }
    if not by_key:
        return []
    runs = WorkflowRun.objects.unfinished().filter(key__in=by_key, store=store.default())
    with transaction.atomic():
        free = dict(runs.select_for_update(skip_locked=True, no_key=True).values_list("id", "key"))
        held = [by_key[key] for key in runs.exclude(id__in=db.id_list([*free])).values_list("key", flat=True)]
        control.cancel_many([*free])
    return held
