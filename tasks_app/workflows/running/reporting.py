"""Telling how a run ended. Failures are reported under their workflow, with a link to the run."""

from tasks_app import run_steps
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import WorkflowRun
from tasks_app.models.workflows import WORKFLOW
from tasks_app.notifications import Subject, describer, report_failure
from tasks_app.workflows import steps, undoing
from tasks_app.workflows.messages import Message, Packet, with_error

NO_REASON = "It was marked as failed, with no error given."


def set_status(run: WorkflowRun, status: str | None, by: str) -> None:
    """Set a status that a user's code chose. No task fails with it, so `failed` is reported here."""
    if status == WorkflowRun.Status.FAILED and run.status != status:
        report_failure(WORKFLOW, _subject(run, by), run.error or NO_REASON)
    run.status = status or run.status


def answer(run: WorkflowRun) -> Message:
    """The message for whoever asked for the run. Only an `error` tells them that it did not get through."""
    if run.status == WorkflowRun.Status.CANCELLED:
        return with_error(run.message, "It was cancelled.")
    if run.status == WorkflowRun.Status.FAILED:
        return with_error(run.message, run.error or NO_REASON)
    return dict(run.message)


@describer(WORKFLOW)
def _describe(endings: list[Outcome]) -> dict[int, Subject]:
    pairs = run_steps.with_runs(endings, WorkflowRun.objects.defer("message"))
    return {ending.task.id: _subject(run, ending.task.type, _undo_in(ending.task)) for ending, run in pairs}


def _undo_in(task: ClaimedTask) -> str:
    return f"the undo of step {Packet.decode(task.data).step}" if task.type.endswith(undoing.SUFFIX) else ""


def _subject(run: WorkflowRun, otherwise: str, part: str = "") -> Subject:
    # Senders choose the names of unknown workflows, and each name would bring its own share of mail.
    name = run.workflow if run.workflow in steps.plans else otherwise
    noun = "run" if run.workflow else "job"  # As `JobQueue` calls it.
    part = part or (run.step and f"step {run.step}")
    return Subject(
        key=name,
        name=name,
        command=f"{part} of {noun} {run.id_with_key}" if part else f"{noun} {run.id_with_key}",
        run=run,
        started_at=run.created_at,
        run_succeeded=run.status == WorkflowRun.Status.DONE,
    )
