"""Actions that make something, and return it. As in `actions`, the caller asks `access` first."""

from collections.abc import Iterable
from itertools import groupby, starmap

from django.db.models import Max
from msgspec.structs import replace

from tasks_app import jobs
from tasks_app.api.tasks import Task
from tasks_app.batches.batch import Batch
from tasks_app.core import codec
from tasks_app.core.masking import refuse_masks
from tasks_app.engine.database import db
from tasks_app.engine.enqueueing.enqueue import enqueue as enqueue_one
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import WrongState
from tasks_app.jobs.running.runs import Time
from tasks_app.models import Job, JobRun, WorkerTask, WorkflowRun
from tasks_app.operations import wording
from tasks_app.operations.accounts.access import User
from tasks_app.operations.acting import action_log
from tasks_app.workflows import Workflow, WorkflowHandle


def enqueue(user: User, task: Task[..., object], arguments: codec.Object, via: str = "") -> WorkerTask:
    """Return a stand-in for the task's row, which a worker may have taken already."""
    refuse_masks(arguments)
    with db.transaction():
        row = WorkerTask(id=task.enqueue_data(arguments).id, type=task.type)
        action_log.record(user, [row], f"Enqueued{via}.", action_log.ADDITION)
    return row


def start_batch(
    user: User, batch: Batch, calls: Iterable[tuple[Task[..., object], codec.Object]], via: str = ""
) -> int:
    def as_member(task: Task[..., object], arguments: codec.Object) -> NewTask:
        refuse_masks(arguments)
        return replace(task.call_for(arguments), owner=batch.owner)

    with db.transaction(), batch:
        members = starmap(as_member, calls)
        for needs_admission, alike in groupby(members, lambda new: new.options.maximum_parallel_instances):
            if needs_admission:
                for member in alike:
                    enqueue_one(member)
            else:
                enqueue_all([*alike], may_refuse=True)
        action_log.record(user, [batch.row], f"Started{via}.", action_log.ADDITION)
    return batch.id


def run_job(
    user: User, job: Job, via: str = "", slot: Time | None = None, params: codec.Object | None = None
) -> JobRun:
    with db.transaction():
        newest_waiting = job.runs.waiting().aggregate(id=Max("id"))["id"] or 0
        run = jobs.run(job, slot=slot, params=params, by=user)
        purpose = f"for the slot {wording.slot(job, run.slot)}" if run.slot else "to run"
        if run.pk > newest_waiting:  # Otherwise such a run was waiting already, and no other was queued.
            action_log.record(user, [job], f"Queued {purpose}{_setting(params)}{via}.")
    return run


def backfill_job(
    user: User,
    job: Job,
    start: Time,
    end: Time,
    rerun: bool = False,
    previewed: str | None = None,
    via: str = "",
    params: codec.Object | None = None,
) -> jobs.Backfill:
    """With the `fingerprint` of a preview, run those very slots or none."""
    with db.transaction():
        backfill = jobs.backfill(job, start, end, rerun=rerun, params=params, by=user)
        if previewed not in (None, backfill.fingerprint):
            raise WrongState(
                "Nothing was started, since the slots to run are no longer those of the preview."
            )
        if backfill.id:
            started = f"Started backfill {backfill.id}{_setting(params)}{via}."
            action_log.record(user, [job], f"{started} {wording.backfill(job, backfill)[0]}")
    return backfill


def _setting(params: codec.Object | None) -> str:
    """The log outlasts a run and is not erased with it, so it has only their names."""
    return f" with other values of {', '.join(params)}" if params else ""


def start_workflow(
    user: User, workflow: Workflow, options: codec.Object, key: str | int | None, via: str = ""
) -> WorkflowRun:
    with db.transaction():
        run = workflow.start(options, key=key).run
        action_log.record(user, [run], f"Asked to start{via}.", action_log.ADDITION)
    return run


def send_event(
    user: User, run: WorkflowRun, name: str, data: object, event_id: str | int | None, via: str = ""
) -> bool:
    """Return False if the event has come before, or the run is done."""
    identity = None if event_id is None else str(event_id)
    with db.transaction():
        if is_new := WorkflowHandle.of(run).send_event(name, data, event_id=identity):
            action_log.record(user, [run], f"Sent the event “{name}”{via}.")
    return is_new
