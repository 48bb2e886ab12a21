"""What a run remembers so that its steps can be undone, by any process and after any deploy.

When a step with an `undo` is sent, the task that would undo it is noted on the run. When the run fails or is
cancelled, it is `undoing` until those of its finished steps have run, the last first. See `RunChanges.end`.

The steps of a function say in their own records whether they have an undo, and one task runs all of those.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from tasks_app.core import codec, masking
from tasks_app.core.options import TaskOptions
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import WrongState
from tasks_app.models import TaskRun, WorkflowRun
from tasks_app.models.workflows import WORKFLOW
from tasks_app.workflows import messages, recorded
from tasks_app.workflows.flow import forget_wait
from tasks_app.workflows.messages import Packet
from tasks_app.workflows.storage.store import Status

SUFFIX = ":undo"  # Of a step's task type.


class Record(msgspec.Struct, omit_defaults=True):
    """`WorkflowRun.undo`."""

    tasks: dict[str, NewTask] = {}  # By step, in the order in which those were sent.
    ending: Status | None = None  # What the run will be when it is undone.
    error: str = ""
    undone: list[str] = []


def record_of(run: WorkflowRun) -> Record:
    return msgspec.json.decode(msgspec.json.encode(run.undo or {}), type=Record)


@contextmanager
def _changing(run: WorkflowRun) -> Iterator[Record]:
    yield (record := record_of(run))
    run.undo = codec.decode(msgspec.json.encode(record)) or None


def note(run: WorkflowRun, step: str, task: NewTask) -> None:
    with _changing(run) as record:
        record.tasks.pop(step, None)
        record.tasks[step] = task


def has_begun(run: WorkflowRun) -> bool:
    return bool(run.undo and run.undo.get("ending"))


def is_under_way(run: WorkflowRun) -> bool:
    return has_begun(run) and not run.finished_at


def has_failed(run: WorkflowRun) -> bool:
    """Whether the run is over with an undo still owed. A function notes its undos only when all are done."""
    if not (run.finished_at and has_begun(run)):
        return False
    record = record_of(run)
    return not record.undone or any(step in run.meta.get("log", ()) for step in record.tasks)


def is_complete(run: WorkflowRun) -> bool:
    return bool(run.finished_at) and has_begun(run) and not has_failed(run)


def begin(run: WorkflowRun, ending: Status) -> None:
    with _changing(run) as record:
        record.ending, record.error = ending, run.error


def may_owe(run: WorkflowRun) -> bool:
    return recorded.may_need_undoing(run) if recorded.is_function(run) else bool(run.undo)


def owed(run: WorkflowRun) -> list[str]:
    """The finished steps that have yet to be undone, in that order."""
    if recorded.is_function(run):
        return [run.step] if recorded.owes_undo(run) else []
    return [step for step in reversed(record_of(run).tasks) if step in run.meta.get("log", ())]


def task_for(run: WorkflowRun, step: str) -> NewTask:
    packet = Packet(run.message, step=step, store=run.store)
    if recorded.is_function(run):
        undo_type = f"workflow.{run.workflow}.{step}{SUFFIX}"
        task = messages.task_for(undo_type, packet, TaskOptions(queue=run.queue), run.pk)
        return messages.with_slot(task, run.meta)
    return msgspec.structs.replace(record_of(run).tasks[step], data=msgspec.json.encode(packet).decode())


def mark_undone(run: WorkflowRun, *steps: str) -> None:
    with _changing(run) as record:
        record.tasks = {step: task for step, task in record.tasks.items() if step not in steps}
        record.undone += steps
    run.meta["undone"] = record.undone


def conclude(run: WorkflowRun) -> Status:
    """Return how a run that owes nothing more has ended. If nothing was undone, it resumes as any other."""
    with _changing(run) as record:
        ending = record.ending or Status.FAILED
        if not record.undone:
            record.ending, record.error = None, ""
    return ending


def restore_error(run: WorkflowRun) -> None:
    """Put the reason why the run is being undone back in the place of an undo's own error."""
    if error := record_of(run).error:
        run.message["error"] = error


def rewind(run: WorkflowRun) -> None:
    """Turn a run that is undone back to the first step that was, with the message that it was given."""
    if recorded.is_function(run):
        recorded.forget_undone(run)
        forget_wait(run.meta)
        run.meta.pop("undone", None)
        run.meta["log"], run.undo = [], None
        return
    again, run.message = _to_repeat(run)
    run.step, run.steps_ahead, run.undo = again[0], [*again, *(run.steps_ahead or ())], None


def first_to_repeat(run: WorkflowRun) -> str:
    """Return the step that `rewind` would turn the run back to, or raise what that would raise."""
    return str(recorded.first_undone(run)) if recorded.is_function(run) else _to_repeat(run)[0][0]


def _to_repeat(run: WorkflowRun) -> tuple[list[str], messages.Message]:
    """The steps of a list that has been undone, and the message for the first of them."""
    undone, log = record_of(run).undone, run.meta["log"]
    first = undone[-1]
    again = log[log.index(first) :]
    if kept := [step for step in again if step not in undone]:
        raise WrongState(f"that would repeat the step {kept[0]!r}, which has no undo; start another run")
    given = last_attempt(run.pk, first).data["message"]
    if masking.has_masked_secret(given):  # The run was done once, and has been sent on since.
        raise WrongState(f"the history no longer has the secrets of the step {first!r}; start another run")
    return again, given


def result_of(run_id: int, step: str) -> object:
    return messages.result(messages.part(last_attempt(run_id, step).result, "message"))


def last_attempt(run_id: int, step: str) -> TaskRun:
    attempts = TaskRun.objects.filter(owner_kind=WORKFLOW, owner_id=run_id).exclude(type__endswith=SUFFIX)
    for attempt in attempts.order_by("-id").iterator(chunk_size=20):
        if (attempt := attempt.decrypted()).data.get("step") == step:
            return attempt
    raise WrongState(f"The history of the step {step!r} is gone.")
