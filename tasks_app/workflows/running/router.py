"""The router, which takes the messages for `workflow`, and the task that ends waits."""

from typing import Any

import msgspec
from django.db import transaction

from tasks_app.api.context import current_task
from tasks_app.api.tasks import task
from tasks_app.engine.database import db
from tasks_app.engine.tasks import outcomes
from tasks_app.exceptions import BelfryError, NotFound, Retry
from tasks_app.models import WorkflowRun
from tasks_app.workflows import messages, steps, undoing
from tasks_app.workflows.flow import SLEEP
from tasks_app.workflows.messages import ROUTER, WAKE, Message, Packet, ResultJson, TaskResult
from tasks_app.workflows.running import reporting
from tasks_app.workflows.running.changes import RunChanges, changing_runs, is_awaited
from tasks_app.workflows.storage import encrypted, locks, store
from tasks_app.workflows.storage.store import Status

DUPLICATE_POLLS = 20


class WorkflowFailed(BelfryError):
    """A run cannot go on, for the reason given."""


@task(type=messages.type_for(ROUTER), queue=ROUTER, atomic=True)
def route(**parts: Any) -> ResultJson:
    """Make a job of a new message, or take a job to the step after the last one in its log."""
    packet = msgspec.convert(parts, Packet)
    message, store_name = messages.checked(packet.message), packet.store or store.default()
    with changing_runs() as changes:
        if key := messages.job_id(message):
            if not (found := locks.for_update_or_retry(store.named(store_name, key))):
                raise NotFound(f"There is no job {key!r}.")
            run = _take_up(changes, found[0], message, packet)
        else:
            run = _begin(changes, store_name, message, packet)
    return TaskResult(run.message).as_json()


def _begin(changes: RunChanges, store_name: str, message: Message, packet: Packet) -> WorkflowRun:
    key = messages.id_for(message, packet.sent_at or changes.now.timestamp())
    meta = message["meta"]
    meta["workflow"] = meta.get("workflow") or messages.part(message, "data").get("command")
    if reply_to := packet.reply_to or meta.get("reply_to"):
        meta["reply_to"] = reply_to
    if created := changes.create(store_name, {key: message}):
        [run] = created
        if meta["workflow"] and not message.get("error"):
            changes.advance(run)
        else:
            changes.hand_to_router(run)  # To fail there, now that there is a document to keep the reason.
        return run
    run = encrypted.decrypted(store.named(store_name, key).get())
    if reply_to:
        if not run.finished_at and current_task().attempt <= DUPLICATE_POLLS:
            raise Retry(locks.REQUEUE_DELAY)
        changes.reply(reply_to, reporting.answer(run))
    return run


def _take_up(changes: RunChanges, run: WorkflowRun, message: Message, packet: Packet) -> WorkflowRun:
    is_latest = packet.revision in (None, run.revision)
    is_over = run.status in (Status.DONE, Status.CANCELLED) or undoing.has_begun(run) or run.emptied_at
    if is_over or (run.finished_at and not is_latest):
        return run
    _lock(run)
    run.task_id = None
    if is_latest:
        run.message = message
    elif run.waits_for:
        changes.wait(run)  # The job has moved on since this was sent, and its wait is not this one's to end.
        return run
    if run.error:
        raise WorkflowFailed(run.error)
    run.meta["workflow"] = run.meta.get("workflow") or messages.command(run.message)
    _check_code(run)
    changes.advance(run)
    return run


def _check_code(run: WorkflowRun) -> None:
    """Leave a run to other workers while it names a workflow or a step that this one lacks.

    When the grace is over no such worker is coming. A step that is gone is then skipped, and the rest fails.
    """
    task = current_task()
    may_wait = bool(run.steps_ahead) and not outcomes.grace_is_over(task)
    try:
        plan = steps.plan_of(run.meta["workflow"])
        plan.remaining(run)
    except NotFound as error:
        if may_wait:
            raise outcomes.Ended(outcomes.left_to_others(task, str(error))) from None
        raise
    if gone := plan.unknown_ahead(run):
        if may_wait:
            raise outcomes.Ended(outcomes.left_to_others(task, f"This code has no step {gone[0]!r}."))
        steps.skip(run, gone)


@task(type=WAKE, queue=ROUTER)
def wake(run_id: int) -> ResultJson | None:
    """End a wait whose deadline has passed, or whose event came while the run was in other hands."""
    return db.retry_through_outages(lambda: _wake(run_id))  # An outage must not fail the run.


def _wake(run_id: int) -> ResultJson | None:
    with transaction.atomic():
        found = locks.for_update_or_retry(WorkflowRun.objects.filter(pk=run_id))
        # `waits_for` is tested after the row is locked, and not in the query. A step that is parking the run
        # right now has not committed its wait. A filter would miss the row, and this task would end without
        # handing over the event.
        if not found or not found[0].waits_for:
            return None
        _lock(run := found[0])
    has_come = any(is_awaited(event, run) for event in run.events.filter(used=False))
    if has_come or run.deadline is None or run.deadline > db.now():
        return None  # As the holder ends, the run is given any event that it waits for.
    if run.meta.get("on_deadline") != "continue":
        raise WorkflowFailed(f"The event {run.waits_for!r} did not come before its deadline.")
    if run.waits_for != SLEEP:
        messages.respond(run.message, event=None)
    return TaskResult(run.message, run.pk, reply_to=ROUTER).as_json()


def _lock(run: WorkflowRun) -> None:
    if not locks.Locker(ROUTER, current_task()).take(run):
        raise Retry(locks.REQUEUE_DELAY)
