"""What the ending of a task means for its run. All of this is in the transaction that settles the task."""

from itertools import chain

import msgspec

from tasks_app.batches import members
from tasks_app.batches.members import WAITER
from tasks_app.core import codec, encryption
from tasks_app.core.options import MAX_LABEL_LENGTH
from tasks_app.engine import control
from tasks_app.engine.settling import history, owners
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import RunStatus, WorkflowRun
from tasks_app.models.workflows import WORKFLOW
from tasks_app.observability import tracing
from tasks_app.workflows import messages, recorded, undoing
from tasks_app.workflows.flow import WAIT_KEYS, forget_wait
from tasks_app.workflows.messages import MESSAGE, ROUTER, Message, Packet, TaskResult
from tasks_app.workflows.running import reporting
from tasks_app.workflows.running.changes import RunChanges, alarms
from tasks_app.workflows.storage import locks
from tasks_app.workflows.storage.store import Status

_decode_result = msgspec.json.Decoder(TaskResult).decode


@owners.handler(WORKFLOW, can_fail=True)
@owners.handler(MESSAGE, can_fail=True)
def _tasks_ended(endings: list[Outcome]) -> list[Outcome]:
    results = [_result_of(ending) for ending in endings]
    run_ids = [
        (result and result.save_to) or ending.task.owner_id or 0
        for ending, result in zip(endings, results, strict=True)
    ]
    changes = RunChanges()
    runs = {run.pk: run for run in changes.lock(run_ids, skip_locked=True)} if any(run_ids) else {}
    held = owners.locked_elsewhere(WorkflowRun, run_ids, runs)
    # A task may outlast its run, as a reply does. The others are trimmed when their run is done.
    done = {run.pk for run in runs.values() if run.finished_at and run.status == Status.DONE}
    history.trim([ending.run_id for ending in endings if ending.run_id and _is_spent(ending, done)])
    for ending, result, run_id in zip(endings, results, run_ids, strict=True):
        if run_id in held:
            continue
        if (run := runs.get(run_id)) and run.emptied_at:
            run = None  # A late message must not start it again from an empty log.
        was_undoing = run and undoing.is_under_way(run)
        if run and was_undoing:
            changes.undo(run)
        if run and run.task_id == ending.task.id:
            run.task_id = None
            is_undo = was_undoing and ending.task.type.endswith(undoing.SUFFIX)
            (_undo_ended if is_undo else _locking_task_ended)(changes, run, ending, result)
        elif result:
            _pass_on(changes, run, result)
        elif ending.status is RunStatus.CANCELLED:
            if run and not (run.finished_at or was_undoing):
                _other_cancelled(changes, run, ending.task)
        elif ending.status is not RunStatus.SUCCEEDED:
            _failed(
                changes, run, ending, blame_run=bool(run and not (was_undoing or locks.who_has_lock(run)))
            )
    changes.write()
    return [ending for ending, run_id in zip(endings, run_ids, strict=True) if run_id in held]


def _is_spent(ending: Outcome, done: set[int]) -> bool:
    """A failed reply is no step, so somebody may yet retry it."""
    return ending.task.owner_id in done and ending.status is RunStatus.SUCCEEDED


def _result_of(ending: Outcome) -> TaskResult | None:
    result = _decode_result(_clear_result(ending)) if ending.result and ending.task.type != WAITER else None
    if result and ending.task.keys and ending.task.options.unique:
        result.save_to = ending.task.owner_id  # The step may have run for several runs.
    return result


def _clear_result(ending: Outcome) -> str:
    stored = ending.result or ""
    return encryption.decrypt(stored) if ending.task.options.encrypt else stored


def _own_message(run: WorkflowRun, shared: Message) -> Message:
    """A unique step ran with another run's message. This run keeps its options, and gets the rest."""
    own: Message = run.message
    step, meta = messages.part(shared, "meta"), run.meta
    forget_wait(meta)
    meta.update({key: step[key] for key in WAIT_KEYS if key in step})
    messages.respond(own, result=messages.result(shared))
    messages.log_worker(own, step["log"][-1])
    return own


def _locking_task_ended(
    changes: RunChanges, run: WorkflowRun, ending: Outcome, result: TaskResult | None
) -> None:
    was_cancelled = run.status == Status.CANCELLED or undoing.is_under_way(run)
    if result and result.save_to:
        changes.touch(run)
        if ending.task.options.unique and messages.job_id(result.message) != messages.job_id(run.message):
            result.message = _own_message(run, result.message)
        run.message = result.message
        if result.map is not None:
            name = f"{run.workflow}.{run.step}"[:MAX_LABEL_LENGTH]
            calls = tracing.following(ending.task.headers, chain(*result.map))
            run.meta["wait_batch"] = members.start_map(name, run.pk, calls)
        if not was_cancelled:
            reporting.set_status(run, result.status, ending.task.type)
        elif batch_id := run.meta.get("wait_batch"):
            members.cancel(batch_id)
    if was_cancelled:
        if run.finished_at and recorded.is_function(run) and undoing.owed(run):
            # The cancel saw no step to undo, and ended the run. But before it committed, the function began a
            # step that has an undo, and could not yet see the cancel. So the run is ended again, and this
            # time undoes that step.
            run.finished_at = None
            changes.end(run, Status.CANCELLED)
        return
    if ending.status is RunStatus.CANCELLED:
        if not run.finished_at:
            changes.end(run, Status.CANCELLED)
    elif ending.status is not RunStatus.SUCCEEDED:
        if run.status == Status.DONE and messages.is_step(ending.task):
            changes.end(run, Status.DONE)
        _failed(changes, run, ending, blame_run=True)
    elif ending.task.type == WAITER:
        if ending.result:
            messages.respond(run.message, result=codec.decode(_clear_result(ending)))
        changes.advance(run)
    elif result and result.reply_to == ROUTER and run.status == Status.FAILED:
        changes.end(run, Status.FAILED)
    elif result and result.reply_to == ROUTER and result.save_to and not result.stopped:
        changes.advance(run)  # The usual way from one step to the next.
    else:
        if run.status in WorkflowRun.OVER:
            if not run.finished_at or messages.is_step(ending.task):
                changes.end(run, Status(run.status))
        elif run.meta.get("wait_for") and not _reply_address(result):
            changes.wait(run)
        elif run.meta.get("wait_batch") and not _reply_address(result):
            changes.wait_for_batch(run, is_new=bool(result and result.map is not None))
        _pass_on(changes, run, result)


def _undo_ended(changes: RunChanges, run: WorkflowRun, ending: Outcome, result: TaskResult | None) -> None:
    step = Packet.decode(ending.task.data).step or ""
    if result:
        run.message["data"] = result.message.get("data")
        undoing.mark_undone(run, *(result.message["meta"]["undone"] if recorded.is_function(run) else [step]))
    else:
        # One task runs all the undos of a function, and its error names the one that failed.
        undo = "An undo" if recorded.is_function(run) else f"The undo of the step {step!r}"
        run.message["error"] = f"{undo} did not succeed: {ending.error}"
        changes.end(run, Status.FAILED)


def _other_cancelled(changes: RunChanges, run: WorkflowRun, task: ClaimedTask) -> None:
    """A task that did not hold the run may yet have been all that would ever move it."""
    if not run.waits_for:
        was_for_router = task.type == messages.type_for(ROUTER) or Packet.decode(task.data).reply_to == ROUTER
        if was_for_router and not locks.who_has_lock(run) and not control.owned_ids(WORKFLOW, run.pk):
            changes.end(run, Status.CANCELLED)
    elif messages.is_wake(task.type):
        if run.deadline and not alarms([run.pk]).exists():
            changes.end(run, Status.CANCELLED)
        elif locks.who_has_lock(run):
            changes.wake(run)  # It was to hand over an event, which must not be lost.
        else:
            changes.wait(run)


def _reply_address(result: TaskResult | None) -> str | None:
    return result.reply_to if result and not result.stopped else None


def _pass_on(changes: RunChanges, run: WorkflowRun | None, result: TaskResult | None) -> None:
    if result and (address := _reply_address(result)):
        changes.reply(address, result.message, run)


def _failed(changes: RunChanges, run: WorkflowRun | None, ending: Outcome, *, blame_run: bool) -> None:
    if run and blame_run and run.status not in (Status.DONE, Status.CANCELLED):
        run.message["error"] = ending.error
        changes.end(run, Status.FAILED)
    packet = Packet.decode(ending.task.data)
    if packet.reply_to and packet.step is None:
        changes.reply(packet.reply_to, messages.with_error(packet.message, ending.error), run)
