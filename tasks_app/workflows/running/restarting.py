"""Starting another run in the place of one that can never resume, as when that would repeat a step.

The new run's id follows from the old one's. So a run is started again only once, and leads to its successor.
"""

from tasks_app import run_steps
from tasks_app.core import masking
from tasks_app.exceptions import BelfryError, WrongState
from tasks_app.models import TaskRun, WorkflowRun
from tasks_app.workflows import messages, recorded, steps
from tasks_app.workflows.messages import CALLER, Message
from tasks_app.workflows.running import control
from tasks_app.workflows.running.changes import changing_runs
from tasks_app.workflows.storage import store

# In `meta`. The old run has answered whoever started it, and the new one takes the present code.
_NOT_CARRIED_OVER = (CALLER, "reply_to", recorded.CODE)


def successor_of(run: WorkflowRun) -> WorkflowRun | None:
    return store.named(run.store, next_id(run)).defer("message").first()


def why_not(run: WorkflowRun) -> str | None:
    if reason := run_steps.why_not_resumable(run):
        return reason
    if not control.why_never_resumable(run):
        return "it can be resumed instead"
    if successor_of(run):
        return "started again already"
    try:
        _first_message(run)
    except BelfryError as refusal:
        return str(refusal)
    return None


def start_again(run: WorkflowRun) -> bool:
    """Start a run with the options that this one began with. Return False if that has been done before."""
    message = _first_message(run)
    with changing_runs() as changes:
        started = changes.create(run.store, {next_id(run): message})
        for successor in started:
            changes.advance(successor)
    return bool(started)


def next_id(run: WorkflowRun) -> str:
    return messages.digest("started again", run.store, run.key)


def _first_message(run: WorkflowRun) -> Message:
    """Steps change the run's own message, but the history has it as the first of them got it."""
    steps.plan_of(run.workflow)
    attempts = run.step_runs.exclude(type=messages.type_for(messages.ROUTER))
    first = attempts.first()
    message = _message_of(first)
    if first and masking.has_masked_secret(message):
        # Only a task's last attempt keeps its secrets. That will do, unless a Retry has changed its options.
        whole = _message_of(attempts.filter(task_id=first.task_id).last())
        message = whole if masking.masked_value(whole) == masking.masked_value(message) else {}
    if not message or message["meta"].get("log") or masking.has_masked_secret(message):
        raise WrongState("the history no longer has the options that it began with")
    message["meta"] = {
        name: value for name, value in message["meta"].items() if name not in _NOT_CARRIED_OVER
    }
    return message


def _message_of(attempt: TaskRun | None) -> Message:
    return messages.part(attempt and attempt.decrypted().data, "message")
