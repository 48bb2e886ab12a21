"""Moving runs along. Saving a step's document and enqueueing what follows it is one transaction."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet

from tasks_app import signals
from tasks_app.batches import members, waiting
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.settling import history
from tasks_app.engine.tasks.new_tasks import NewTask, Owner
from tasks_app.exceptions import NotFound
from tasks_app.models import FutureTask, WorkflowEvent, WorkflowRun
from tasks_app.models.workflows import WORKFLOW
from tasks_app.workflows import messages, recorded, steps, undoing
from tasks_app.workflows.flow import SLEEP, forget_wait
from tasks_app.workflows.messages import CALL_SUFFIX, CALLER, ROUTER, WAKE, WAKE_SUFFIX, Message, Packet
from tasks_app.workflows.running import reporting
from tasks_app.workflows.storage import encrypted, locked_reads, locks, store
from tasks_app.workflows.storage.store import Status

logger = logging.getLogger("belfry")


class RunChanges:
    """Changes to runs that were read for update, gathered so that a set of them costs a few statements."""

    def __init__(self) -> None:
        self._changed: dict[int, WorkflowRun] = {}
        self._waiting: list[WorkflowRun] = []
        self._undoing: dict[int, WorkflowRun] = {}
        self._deadlines_met: list[int] = []
        self._done: list[WorkflowRun] = []
        self._callers: list[int] = []  # The tasks that stand for runs which have ended.
        self._tasks: list[tuple[NewTask, WorkflowRun | None]] = []  # Each with the run that it is to hold.

    @cached_property
    def now(self) -> datetime:
        """The database's time. `create` and `lock` learn it on the way, which saves a round trip."""
        return db.now()

    def create(self, store_name: str, by_id: Mapping[str, Message]) -> list[WorkflowRun]:
        """Make a run of each message under its id, and return those whose id was not taken."""
        runs = store.reserve(store_name, by_id)
        for run in runs:
            self.now = run.created_at
            self.touch(run)
        return runs

    def lock(self, ids: Sequence[int], *, skip_locked: bool = False) -> list[WorkflowRun]:
        return self._noting_time(locked_reads.by_id(ids, skip_locked=skip_locked))

    def lock_named(self, store_name: str, key: Any) -> list[WorkflowRun]:
        return self._noting_time(locked_reads.by_name(store_name, key))

    def _noting_time(self, locked: locked_reads.Locked) -> list[WorkflowRun]:
        if locked.read_at:
            self.now = locked.read_at
        return locked.runs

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
            remaining = plan.remaining(run)
        except NotFound:
            self.hand_to_router(run)  # This process may lack code that the router has.
            return
        if plan.unknown_ahead(run):
            # Newer code may have put a step in, which this process would pass over. The router offers the run
            # to the other workers before it takes a step for gone.
            self.hand_to_router(run)
            return
        if remaining:
            self.hand_to(run, plan.send(run, remaining))
            return
        if run.step and (skipped := [name for name in plan.names if name not in plan.finished(run)]):
            run.meta["skipped"] = [*dict.fromkeys([*run.meta.get("skipped", ()), *skipped])]
            logger.warning("%s is done without the steps %s, which it was already past.", run, skipped)
        self.end(run, Status.DONE)

    def hand_to_router(self, run: WorkflowRun) -> None:
        """Let the router find the next step. If there is none it fails, and is reported like any task."""
        self.hand_to(run, messages.task_to(ROUTER, Packet(run.message, store=run.store), run.pk, run.queue))

    def hand_to(self, run: WorkflowRun, task: NewTask) -> None:
        """Enqueue a task that has the run's lock from the start."""
        self._set_status(run, Status.PENDING)
        self._tasks.append((task, run))

    def wait(self, run: WorkflowRun) -> None:
        """Park the run, unless the event that it waits for has come."""
        self.touch(run)
        self._waiting.append(run)

    def wait_for_batch(self, run: WorkflowRun, *, retry: bool = False, is_new: bool = False) -> None:
        owner = Owner(WORKFLOW, run.pk)
        options = {"retry": retry or "retry_batch" in run.meta, "any_ending": recorded.is_function(run)}
        self.hand_to(run, waiting.waiter(run.meta["wait_batch"], owner, run.queue, is_new=is_new, **options))

    def end(self, run: WorkflowRun, status: Status) -> None:
        """End the run, once it has undone what it must."""
        if status != Status.DONE and not undoing.has_begun(run) and undoing.may_owe(run):
            undoing.begin(run, status)
            self.undo(run)
        else:
            self._finish(run, status)

    def undo(self, run: WorkflowRun) -> None:
        """Start the next undo, unless a task has the run. Then its ending comes back here."""
        self._set_status(run, Status.UNDOING)
        self._undoing[run.pk] = run

    def _finish(self, run: WorkflowRun, status: Status) -> None:
        self._set_status(run, status)
        self._undoing.pop(run.pk, None)
        if status == Status.DONE:
            self._done.append(run)
        if not (workflow := run.meta.get("workflow")):
            return
        if isinstance(caller := run.meta.get(CALLER), int):
            self._callers.append(caller)
        if address := run.meta.get("reply_to"):
            self.reply(address, reporting.answer(run))
        if signals.workflow_ended.receivers:
            facts = {"run_id": run.key, "status": status.value, "error": run.error}
            transaction.on_commit(partial(signals.workflow_ended.send_robust, workflow, **facts))

    def reply(self, address: str, message: Any, run: WorkflowRun | None = None) -> None:
        """With a run, the reply is cancelled with it, and a failure of the reply fails it."""
        packet = Packet(message, sent_at=self.now.timestamp())
        if run:
            packet.store, packet.revision = run.store, run.revision
            if run.pk in self._changed:
                packet.revision += 1  # It is about to be saved with this very message.
        via = run.queue if run and address == ROUTER else None
        self._tasks.append((messages.task_to(address, packet, run.pk if run else None, via), None))

    def wake(self, run: WorkflowRun, at: datetime | None = None) -> None:
        """Have a task look whether the run's wait is over."""
        data, options = as_json({"run_id": run.pk}), TaskOptions(queue=run.queue)
        task_type = steps.wake_type(str(run.meta.get("workflow")))
        task = NewTask(task_type, data, options, None, at, Owner(WORKFLOW, run.pk))
        self._tasks.append((messages.encrypted_like(run.message, task), None))

    def write(self) -> None:
        self._hand_out_events()
        self._hand_out_undos()
        if self._deadlines_met:
            # One that is skipped is falling due right now, and will find nothing to do.
            outdated = alarms(self._deadlines_met).select_for_update(skip_locked=True)
            FutureTask.objects.filter(id__in=outdated.values("id")).delete()
        task_ids = enqueue_all(
            [messages.encrypted_like(run.message, task) if run else task for task, run in self._tasks]
        )
        for (_, run), task_id in zip(self._tasks, task_ids, strict=True):
            if run:
                run.task_id = task_id
        if self._changed:
            store.save(list(self._changed.values()), self.now)
        history.trim_owned(WORKFLOW, [run.pk for run in self._done], messages.without_map)
        recorded.forget_digests([run.pk for run in self._done if recorded.is_function(run)])
        if self._callers:
            members.wake(
                FutureTask.objects.filter(id__in=db.id_list(self._callers), type__endswith=CALL_SUFFIX)
            )

    def _set_status(self, run: WorkflowRun, status: Status) -> None:
        self.touch(run)
        run.status = status.value
        if run.deadline:
            run.deadline = None
            self._deadlines_met.append(run.pk)

    def _hand_out_undos(self) -> None:
        if not self._undoing:
            return
        held = locks.who_has_locks([run for run in self._undoing.values() if run.task_id])
        for run in [run for run in self._undoing.values() if run.pk not in held]:
            if owed := undoing.owed(run):
                self._tasks.append((undoing.task_for(run, owed[0]), run))
            else:
                self._finish(run, undoing.conclude(run))

    def _hand_out_events(self) -> None:
        if not self._waiting:
            return
        unused = WorkflowEvent.objects.filter(
            run__in=db.id_list([run.pk for run in self._waiting]), used=False
        )
        inboxes = defaultdict(list)
        for each in unused.order_by("id"):
            inboxes[each.run_id].append(each)
        used = []
        for run in self._waiting:
            if event := next((each for each in inboxes[run.pk] if is_awaited(each, run)), None):
                used.append({"id": event.pk, "used": True})
                run.message.pop("error", None)
                if event.name != SLEEP:
                    messages.respond(run.message, event=encrypted.data_of_event(run, event.data))
                self.advance(run)
            elif run.deadline is None and (deadline := self._deadline_for(run)):
                run.deadline = deadline
                self.wake(run, at=deadline)
        bulk.update_rows(WorkflowEvent, used)

    def _deadline_for(self, run: WorkflowRun) -> datetime | None:
        """A date holds as long as it lies ahead. A run that is resumed after it waits as long again."""
        if (until := run.meta.get("wait_until")) is not None:
            is_first_wait = "wait_seconds" not in run.meta
            run.meta.setdefault("wait_seconds", max(until - self.now.timestamp(), 0))
            if is_first_wait or until > self.now.timestamp():
                return datetime.fromtimestamp(until, UTC)
        seconds = run.meta.get("wait_seconds")
        return None if seconds is None else self.now + timedelta(seconds=seconds)


def alarms(run_ids: list[int]) -> QuerySet[FutureTask]:
    """The tasks that act on the deadlines of runs."""
    wakes = Q(type=WAKE) | Q(type__endswith=WAKE_SUFFIX)
    return FutureTask.objects.filter(wakes, owner_kind=WORKFLOW, owner_id__in=db.id_list(run_ids))


def is_awaited(event: WorkflowEvent, run: WorkflowRun) -> bool:
    wanted_id = run.meta.get("event_id")
    has_id = wanted_id is None or event.event_id in (str(wanted_id), encrypted.event_id(run, str(wanted_id)))
    return event.name == run.meta.get("wait_for") and has_id and not _is_late(event, run)


def _is_late(event: WorkflowEvent, run: WorkflowRun) -> bool:
    """By the times on record, since no worker may have been up to end the wait at its deadline."""
    if run.deadline:
        return event.received_at > run.deadline
    # The run is being parked. A date that has passed holds the first time, and not after a resume.
    until = None if "wait_seconds" in run.meta else run.meta.get("wait_until")
    return until is not None and event.received_at.timestamp() > until


@contextmanager
def changing_runs() -> Iterator[RunChanges]:
    with transaction.atomic():
        db.take_write_lock()
        changes = RunChanges()
        yield changes
        changes.write()
