"""Following a run from the outside, and what may be done to it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from django.db.models import Max, QuerySet

from tasks_app import run_steps
from tasks_app.api import asynchronous, waiting
from tasks_app.api.asynchronous import async_form
from tasks_app.api.waiting import Update
from tasks_app.core import codec, encryption
from tasks_app.core.durations import Duration
from tasks_app.core.options import checked_label
from tasks_app.core.progress import Progress
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.watching import SLOW_POLL_SECONDS, Watch
from tasks_app.exceptions import MissingKey, NotFound, TaskCancelled, TaskFailed, WrongState
from tasks_app.models import TaskRun, WorkerTask, WorkflowEvent, WorkflowRun
from tasks_app.models.workflows import WORKFLOW
from tasks_app.workflows import messages, recorded, steps, undoing
from tasks_app.workflows.messages import Options
from tasks_app.workflows.running import control
from tasks_app.workflows.running.changes import changing_runs, is_awaited
from tasks_app.workflows.storage import encrypted, locks
from tasks_app.workflows.storage import store as documents
from tasks_app.workflows.storage.store import Status

T = TypeVar("T")


@dataclass(frozen=True)
class WorkflowHandle:
    """It holds only the id, so `WorkflowHandle(id)` finds the run again from anywhere."""

    id: str
    store: str = field(default_factory=documents.default)

    def __post_init__(self) -> None:
        checked_label("name of a store", self.store)

    @classmethod
    def of(cls, run: WorkflowRun) -> Self:
        return cls(run.key, run.store)

    @property
    def run(self) -> WorkflowRun:
        return self._only(list(self._rows()))

    @property
    def status(self) -> str:
        return self._only(list(self._rows().values_list("status", flat=True)))

    @property
    def options(self) -> Options:
        """The options as the last finished step left them."""
        return _options_of(encrypted.decrypted(self.run))

    @property
    def progress(self) -> Progress | None:
        """What the run's function, or one of its steps, has last reported."""
        return progress_of(self.run)

    def wait(self, timeout: Duration | None = None) -> Any:
        """Return the run's result. Raise TaskFailed if there is none, or WaitTimeout after `timeout`."""
        return _result_of(self.wait_until_over(timeout))

    def wait_until_over(self, timeout: Duration | None = None) -> WorkflowRun:
        waiting.wait_for(lambda: not self._rows().filter(finished_at=None).exists(), timeout, self._subject)
        return _with_failed_step(self.run)

    async def aresult(self, timeout: Duration | None = None) -> Any:
        """Like `wait`, for async code. It holds neither a thread nor a connection."""
        return _result_of(await self.await_until_over(timeout))

    async def await_until_over(self, timeout: Duration | None = None) -> WorkflowRun:
        if (run := await waiting.answer(_ENDINGS, self, self._subject, timeout)) is None:
            raise self._missing()
        return run

    def updates(self) -> AsyncIterator[Update]:
        """Yield the run's status, progress and its step's output: now, and at each change, until its end."""
        return waiting.updates(_UPDATES, self, self._subject, self._missing())

    def send_event(
        self, name: str, data: Any = None, *, event_id: str | None = None, reopen: bool = False
    ) -> bool:
        """Deliver an event, which is kept until the run waits for it.

        Return False if it has been delivered before, going by its id or else by its data, or if the run is
        done. With `reopen`, a list that is done takes the event and repeats its last step.
        """
        checked_label("event", name)
        data = {} if data is None else codec.decode(codec.encode(data, "event"))
        identity = messages.digest(data) if event_id is None else messages.identity("event id", event_id)
        in_callers_transaction = db.in_transaction()
        with changing_runs() as changes:
            # If we locked a run that is at work, its step could not end until the caller commits. So the
            # event is stored without the lock. The step may then park the run before the event can be seen,
            # and nothing would end that wait. So a task is enqueued with the event, and looks again after the
            # commit.
            at_work = (
                self._rows()
                .filter(finished_at=None, waits_for="")
                .only("key", "queue", "message", "emptied_at")
            )
            busy = at_work.first() if in_callers_transaction else None
            run = busy or self._only(changes.lock_named(self.store, self.id))
            if run.emptied_at:
                if reopen:
                    raise WrongState(f"{run} cannot be reopened: {run_steps.EMPTIED}.")
                return False
            is_done = not busy and run.status == Status.DONE
            if is_done and reopen and recorded.is_function(run):
                raise WrongState(f"{run} is done, and a function cannot be reopened. Start another run.")
            event = WorkflowEvent(run=run, name=name, event_id=identity, data=data, received_at=changes.now)
            if (is_done and not reopen) or not documents.add_event(event):
                return False
            if busy:
                changes.wake(run)
                return True
            if is_done:
                run.meta.update(log=run.meta.get("log", [])[:-1], wait_for=name, event_id=identity)
                run.status = Status.PENDING.value
                changes.touch(run)
            if is_awaited(event, run) and run.status not in WorkflowRun.OVER and not undoing.has_begun(run):
                if locks.who_has_lock(run):
                    changes.wake(run)
                else:
                    changes.wait(run)
        return True

    def resume(self) -> None:
        """Take up a failed or cancelled run at the step where it ended. One that was waiting waits anew.

        If an undo failed, the undoing goes on. A run that is undone starts again at the first step that was.
        """
        run = self.run
        run_steps.require_resumed(run, control.resume_many([run.pk]))

    def cancel(self) -> bool:
        """End the run, interrupting its step. Return False if it was over, or being undone, already."""
        return bool(control.cancel_many([self._only(list(self._rows().values_list("id", flat=True)))]))

    async def arun(self) -> WorkflowRun:
        return await asynchronous.call(lambda: self.run)

    async def astatus(self) -> str:
        return await asynchronous.call(lambda: self.status)

    async def aoptions(self) -> Options:
        return await asynchronous.call(lambda: self.options)

    async def aprogress(self) -> Progress | None:
        return await asynchronous.call(lambda: self.progress)

    asend_event = async_form(send_event)
    aresume = async_form(resume)
    acancel = async_form(cancel)

    @property
    def _subject(self) -> str:
        return f"The workflow run {self.id}"

    def _missing(self) -> NotFound:
        return NotFound(f"There is no workflow run {self.id!r}.")

    def _rows(self) -> QuerySet[WorkflowRun]:
        return documents.named(self.store, self.id)

    def _only(self, found: list[T]) -> T:
        if not found:
            raise self._missing()
        return found[0]


def stored_result(run: WorkflowRun) -> Any:
    """What the function returned. For a list, what its last step did, or else the options."""
    _require_contents(run)
    run = encrypted.decrypted(run)
    result = messages.result(run.message)
    return _options_of(run) if result is None and not recorded.is_function(run) else result


def _result_of(run: WorkflowRun) -> Any:
    if run.status == Status.CANCELLED:
        raise TaskCancelled(f"{run} was cancelled.")
    if run.status != Status.DONE:
        raise TaskFailed(f"{run} failed: {run_steps.EMPTIED if run.emptied_at else run.error}")
    plan = steps.plans.get(run.workflow)
    return plan.arguments.result_in(stored_result(run)) if plan else stored_result(run)


def _with_failed_step(run: WorkflowRun) -> WorkflowRun:
    """Only the step that ended an encrypted run has the text of its error. Return a run that has it too."""
    if run.error and messages.is_encrypted(run.message):
        with suppress(MissingKey):
            if failure := run.step_runs.filter(final=True, error=run.error).last():
                run.message["error"] = failure.decrypted().error
    return run


def progress_of(run: WorkflowRun) -> Progress | None:
    return _reports({run.pk: run.task_id})[run.pk][0]


def _reports(task_ids: dict[int, int | None]) -> dict[int, tuple[Progress | None, str | None]]:
    """Given each run's present task, return the run's latest progress, and the output of that task."""
    tasks = WorkerTask.objects.filter(id__in=db.id_list([*filter(None, task_ids.values())]))
    live: dict[int, list[Any]] = {
        pk: [progress, encryption.decrypt_if_possible(output) if options.get("encrypt") else output]
        for pk, progress, output, options in tasks.values_list("id", "progress", "output", "options")
    }
    reports = {pk: live.get(task_id or 0, [None, None]) for pk, task_id in task_ids.items()}
    silent = db.id_list([pk for pk, (progress, _) in reports.items() if not progress])
    ended = TaskRun.objects.filter(owner_kind=WORKFLOW, owner_id__in=silent, progress__isnull=False)
    latest = ended.values("owner_id").annotate(latest=Max("id")).values("latest")
    earlier = dict(TaskRun.objects.filter(id__in=latest).values_list("owner_id", "progress"))
    return {pk: (Progress.of(now or earlier.get(pk)), output) for pk, (now, output) in reports.items()}


def _standings(handles: set[WorkflowHandle]) -> Iterator[tuple[WorkflowHandle, int, str, int | None, bool]]:
    """For each run that exists: its handle, its primary key, its status, its task, and whether it is over."""
    for store in {handle.store for handle in handles}:
        wanted = {each.id: each for each in handles if each.store == store and documents.is_id(each.id)}
        for key, pk, status, task_id, is_over in db.query(
            f"""SELECT key, id, status, task_id, finished_at IS NOT NULL FROM {WorkflowRun._meta.db_table}
                WHERE store = %(store)s AND key {db.dialect().among_texts("keys")}""",
            store=store,
            keys=as_json([*wanted]),
        ):
            yield wanted[key], pk, status, task_id, is_over


def _endings(handles: set[WorkflowHandle]) -> dict[WorkflowHandle, WorkflowRun | None]:
    found = {handle: pk if is_over else None for handle, pk, _, _, is_over in _standings(handles)}
    endings: dict[WorkflowHandle, WorkflowRun | None] = dict.fromkeys(handles - found.keys())
    if over := [*filter(None, found.values())]:
        runs = WorkflowRun.objects.filter(pk__in=db.id_list(over), finished_at__isnull=False)
        endings |= {WorkflowHandle.of(run): _with_failed_step(run) for run in runs}
    return endings


def _updates(handles: set[WorkflowHandle]) -> dict[WorkflowHandle, Update | None]:
    standings = [*_standings(handles)]
    reports = _reports({pk: task_id for _, pk, _, task_id, _ in standings})
    found = {
        handle: Update(status, *reports[pk], bool(is_over)) for handle, pk, status, _, is_over in standings
    }
    return {handle: found.get(handle) for handle in handles}


_ENDINGS = Watch(_endings)
_UPDATES = Watch(_updates, SLOW_POLL_SECONDS)


def _require_contents(run: WorkflowRun) -> None:
    if run.emptied_at:
        raise NotFound(f"{run} is {run.status}, but {run_steps.EMPTIED}.")


def _options_of(run: WorkflowRun) -> Options:
    _require_contents(run)
    return messages.part(messages.part(run.message, "data"), "options")
