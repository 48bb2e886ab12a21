"""Moving runs along. Saving a step's document and enqueueing what follows it is one transaction."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from django.db import transaction

from tasks_app.engine import db, hooks
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.dialects import as_json
from tasks_app.engine.enqueue import NewTask, Owner, enqueue_all
from tasks_app.engine.outcomes import Outcome
from tasks_app.exceptions import NotFound
from tasks_app.models import FutureTask, RunStatus, WorkflowEvent, WorkflowRun
from tasks_app.models.workflows import WORKFLOW
from tasks_app.options import TaskOptions
from tasks_app.workflows import locks, messages, reporting, steps, store
from tasks_app.workflows.flow import forget_wait
from tasks_app.workflows.messages import MESSAGE, ROUTER, Envelope, Verdict
from tasks_app.workflows.store import Status

WAKE = "jobqueue.workflow.wake"

_decode_verdict = msgspec.json.Decoder(Verdict).decode


class Progress:
    """Changes to runs that were read for update, gathered so that a batch of them costs a few statements."""

    def __init__(self) -> None:
        self.now = db.now()
        self._changed: dict[int, WorkflowRun] = {}
        self._waiting: list[WorkflowRun] = []
        self._deadlines_met: list[int] = []
        self._tasks: list[tuple[NewTask, WorkflowRun | None]] = []  # Each with the run that it is to hold.

    def touch(self, run: WorkflowRun) -> None:
        self._changed[run.pk] = run

    def advance(self, run: WorkflowRun) -> None:
        """Start the step after the last one in the log, or end the run."""
        forget_wait(run.meta)
        self._set_status(run, Status.PENDING)
        if not run.meta.get("workflow"):
            return
        try:
            plan = steps.plan_of(run.meta["workflow"])
            index = plan.position(run)
        except NotFound:
            self.hand_to_router(run)  # This process may lack code that the router has.
            return
        if index < len(plan.steps):
            self.hand_to(run, plan.send(run, index))
        else:
            self.end(run, Status.DONE)

    def hand_to_router(self, run: WorkflowRun) -> None:
        """Let the router find the next step. If there is none it fails, and is reported like any task."""
        self.hand_to(run, messages.letter(ROUTER, Envelope(run.message, store=run.store), run.pk, run.queue))

    def hand_to(self, run: WorkflowRun, task: NewTask) -> None:
        """Enqueue a task that has the run's lock from the start."""
        self._set_status(run, Status.PENDING)
        self._tasks.append((task, run))

    def wait(self, run: WorkflowRun) -> None:
        """Park the run, unless the event that it waits for has come."""
        self.touch(run)
        self._waiting.append(run)

    def end(self, run: WorkflowRun, status: Status) -> None:
        self._set_status(run, status)
        if run.meta.get("workflow") and (address := run.meta.get("reply_to")):
            self.reply(address, reporting.answer(run))

    def reply(self, address: str, message: Any, run: WorkflowRun | None = None) -> None:
        """With a run, the reply is cancelled with it, and a failure of the reply fails it."""
        envelope = Envelope(message, sent_at=self.now.timestamp())
        if run:
            envelope.store, envelope.revision = run.store, run.revision
            if run.pk in self._changed:
                envelope.revision += 1  # It is about to be saved with this very message.
        via = run.queue if run and address == ROUTER else None
        self._tasks.append((messages.letter(address, envelope, run.pk if run else None, via), None))

    def wake(self, run: WorkflowRun, at: datetime | None = None) -> None:
        """Have a task look whether the run's wait is over."""
        data, options = as_json({"run_id": run.pk}), TaskOptions(queue=run.queue)
        self._tasks.append((NewTask(WAKE, data, options, None, at, Owner(WORKFLOW, run.pk)), None))

    def write(self) -> None:
        self._hand_out_events()
        if self._deadlines_met:
            # One that is skipped is falling due right now, and will find nothing to do.
            alarms = FutureTask.objects.filter(type=WAKE, owner_id__in=db.listed(self._deadlines_met))
            free = list(alarms.select_for_update(skip_locked=True).values_list("id", flat=True))
            FutureTask.objects.filter(id__in=db.listed(free)).delete()
        task_ids = enqueue_all([task for task, _ in self._tasks])
        for (_, run), task_id in zip(self._tasks, task_ids, strict=True):
            if run:
                run.task_id = task_id
        store.save(list(self._changed.values()), self.now)

    def _set_status(self, run: WorkflowRun, status: Status) -> None:
        self.touch(run)
        run.status = status.value
        if run.deadline:
            run.deadline = None
            self._deadlines_met.append(run.pk)

    def _hand_out_events(self) -> None:
        if not self._waiting:
            return
        unused = WorkflowEvent.objects.filter(
            run__in=db.listed([run.pk for run in self._waiting]), used=False
        )
        inboxes = defaultdict(list)
        for each in unused.order_by("id"):
            inboxes[each.run_id].append(each)
        used = []
        for run in self._waiting:
            if event := next((each for each in inboxes[run.pk] if is_awaited(each, run)), None):
                used.append({"id": event.pk, "used": True})
                run.message.pop("error", None)
                messages.respond(run.message, event=event.data)
                self.advance(run)
            elif run.deadline is None and (deadline := self._deadline_for(run)):
                run.deadline = deadline
                self.wake(run, at=deadline)
        db.update_rows(WorkflowEvent, used)

    def _deadline_for(self, run: WorkflowRun) -> datetime | None:
        """A date holds as long as it lies ahead. A run that is resumed after it waits as long again."""
        if (until := run.meta.get("wait_until")) is not None:
            run.meta.setdefault("wait_seconds", max(until - self.now.timestamp(), 0))
            if until > self.now.timestamp():
                return datetime.fromtimestamp(until, UTC)
        seconds = run.meta.get("wait_seconds")
        return None if seconds is None else self.now + timedelta(seconds=seconds)


def is_awaited(event: WorkflowEvent, run: WorkflowRun) -> bool:
    wanted_id = run.meta.get("event_id")
    return event.name == run.meta.get("wait_for") and (wanted_id is None or str(wanted_id) == event.event_id)


@contextmanager
def progressing() -> Iterator[Progress]:
    with transaction.atomic():
        db.take_write_lock()
        progress = Progress()
        yield progress
        progress.write()


@hooks.owner(WORKFLOW)
@hooks.owner(MESSAGE)
def _tasks_ended(endings: list[Outcome]) -> None:
    verdicts = [_decode_verdict(ending.result) if ending.result else None for ending in endings]
    run_ids = [
        (verdict and verdict.save_to) or ending.task.owner_id or 0
        for ending, verdict in zip(endings, verdicts, strict=True)
    ]
    runs = {run.pk: run for run in store.for_update(WorkflowRun.objects.filter(pk__in=db.listed(run_ids)))}
    progress = Progress()
    for ending, verdict, run_id in zip(endings, verdicts, run_ids, strict=True):
        run = runs.get(run_id)
        if run and run.task_id == ending.task.id:
            run.task_id = None
            _holder_ended(progress, run, ending, verdict)
        elif verdict:
            _pass_on(progress, run, verdict)
        elif ending.status not in (RunStatus.SUCCEEDED, RunStatus.CANCELLED):
            _failed(progress, run, ending, blame_run=run is not None and not locks.holder_of(run))
    progress.write()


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
    elif run.status == Status.FAILED and verdict and verdict.reply_to == ROUTER:
        progress.end(run, Status.FAILED)
    elif verdict and verdict.reply_to == ROUTER and verdict.save_to and not verdict.stopped:
        progress.advance(run)
    else:
        if run.status in WorkflowRun.OVER:
            if not run.finished_at or is_step(ending.task):
                progress.end(run, Status(run.status))
        elif run.meta.get("wait_for") and not _replies(verdict):
            progress.wait(run)
        _pass_on(progress, run, verdict)


def is_step(task: ClaimedTask) -> bool:
    """The run of a step is answered when the step ends, whatever status is set before then."""
    return Envelope.open(task.data).step is not None


def _replies(verdict: Verdict | None) -> bool:
    return bool(verdict and verdict.reply_to and not verdict.stopped)


def _pass_on(progress: Progress, run: WorkflowRun | None, verdict: Verdict | None) -> None:
    if verdict and verdict.reply_to and not verdict.stopped:
        progress.reply(verdict.reply_to, verdict.message, run)


def _failed(progress: Progress, run: WorkflowRun | None, ending: Outcome, *, blame_run: bool) -> None:
    if run and blame_run and run.status not in (Status.DONE, Status.CANCELLED):
        run.message["error"] = ending.error
        progress.end(run, Status.FAILED)
    envelope = Envelope.open(ending.task.data)
    if envelope.reply_to and envelope.step is None:
        progress.reply(envelope.reply_to, messages.with_error(envelope.message, ending.error), run)
