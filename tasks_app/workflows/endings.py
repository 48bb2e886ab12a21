"""What the ending of a task means for its run. All of this is in the transaction that settles the task."""

import msgspec

from tasks_app.engine import db, owners
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.outcomes import Outcome
from tasks_app.models import RunStatus, WorkflowRun
from tasks_app.models.workflows import WORKFLOW
from tasks_app.workflows import locks, messages, reporting
from tasks_app.workflows.messages import MESSAGE, ROUTER, Envelope, Verdict
from tasks_app.workflows.progress import Progress
from tasks_app.workflows.store import Status

_decode_verdict = msgspec.json.Decoder(Verdict).decode


@owners.handler(WORKFLOW, can_fail=True)
@owners.handler(MESSAGE, can_fail=True)
def _tasks_ended(endings: list[Outcome]) -> list[Outcome]:
    verdicts = [_decode_verdict(ending.result) if ending.result else None for ending in endings]
    run_ids = [
        (verdict and verdict.save_to) or ending.task.owner_id or 0
        for ending, verdict in zip(endings, verdicts, strict=True)
    ]
    progress = Progress()
    concerned = WorkflowRun.objects.filter(pk__in=db.listed(run_ids))
    runs = {run.pk: run for run in progress.lock(concerned, skip_locked=True)} if any(run_ids) else {}
    missing = {*run_ids} - {0, *runs}
    held = {*concerned.filter(pk__in=missing).values_list("id", flat=True)} if missing else ()
    for ending, verdict, run_id in zip(endings, verdicts, run_ids, strict=True):
        if run_id in held:
            continue
        run = runs.get(run_id)
        if run and run.task_id == ending.task.id:
            run.task_id = None
            _holder_ended(progress, run, ending, verdict)
        elif verdict:
            _pass_on(progress, run, verdict)
        elif ending.status not in (RunStatus.SUCCEEDED, RunStatus.CANCELLED):
            _failed(progress, run, ending, blame_run=run is not None and not locks.holder_of(run))
    progress.write()
    return [ending for ending, run_id in zip(endings, run_ids, strict=True) if run_id in held]


def _holder_ended(progress: Progress, run: WorkflowRun, ending: Outcome, verdict: Verdict | None) -> None:
    was_cancelled = run.status == Status.CANCELLED
    if verdict and verdict.save_to:
        progress.touch(run)
        run.message = verdict.message
        if not was_cancelled:
            reporting.set_status(run, verdict.status, ending.task.type)
    if was_cancelled:
        return
    if ending.status is RunStatus.CANCELLED:
        if not run.finished_at:
            progress.end(run, Status.CANCELLED)
    elif ending.status is not RunStatus.SUCCEEDED:
        if run.status == Status.DONE and is_step(ending.task):
            progress.end(run, Status.DONE)
        _failed(progress, run, ending, blame_run=True)
    elif verdict and verdict.reply_to == ROUTER and run.status == Status.FAILED:
        progress.end(run, Status.FAILED)
    elif verdict and verdict.reply_to == ROUTER and verdict.save_to and not verdict.stopped:
        progress.advance(run)  # The usual way from one step to the next.
    else:
        if run.status in WorkflowRun.OVER:
            if not run.finished_at or is_step(ending.task):
                progress.end(run, Status(run.status))
        elif run.meta.get("wait_for") and not _reply_address(verdict):
            progress.wait(run)
        _pass_on(progress, run, verdict)


def is_step(task: ClaimedTask) -> bool:
    """The run of a step is answered when the step ends, whatever status is set before then."""
    return Envelope.open(task.data).step is not None


def _reply_address(verdict: Verdict | None) -> str | None:
    return verdict.reply_to if verdict and not verdict.stopped else None


def _pass_on(progress: Progress, run: WorkflowRun | None, verdict: Verdict | None) -> None:
    if verdict and (address := _reply_address(verdict)):
        progress.reply(address, verdict.message, run)


def _failed(progress: Progress, run: WorkflowRun | None, ending: Outcome, *, blame_run: bool) -> None:
    if run and blame_run and run.status not in (Status.DONE, Status.CANCELLED):
        run.message["error"] = ending.error
        progress.end(run, Status.FAILED)
    envelope = Envelope.open(ending.task.data)
    if envelope.reply_to and envelope.step is None:
        progress.reply(envelope.reply_to, messages.with_error(envelope.message, ending.error), run)
