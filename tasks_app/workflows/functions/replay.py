"""One pass through a workflow's function: matching its calls with their records, and ending its task."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NoReturn

from tasks_app.core import codec
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import db
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import CallFailed
from tasks_app.workflows import recorded
from tasks_app.workflows.flow import Flow
from tasks_app.workflows.messages import Message
from tasks_app.workflows.recorded import Record, Status

MAX_STEPS = 20_000


class Unwind(BaseException):
    """It takes the function off the stack when its task has to end. `except Exception` does not catch it."""


class Replay:
    def __init__(self, task: ClaimedTask, message: Message, defaults: TaskOptions, *, undoing: bool) -> None:
        self.task = task
        self.document = Flow(message)  # It takes the wait with which this pass may end.
        self.defaults = defaults  # For steps.
        self.undoing = undoing  # Then the function only shows which steps it has run, and starts nothing.
        self.undos: list[Callable[[], str]] = []  # Of the steps that have been passed. Each returns its step.
        self.is_unwinding = False
        self.outcome: Outcome | None = None  # How the task ends, unless it succeeds and the run waits.
        self.records = recorded.load(task.owner_id or 0, is_encrypted=bool(task.options.encrypt))
        self._calls: Counter[str] = Counter()
        self._last_answered: Record | None = None
        self._passed_over = 0
        # A deploy may have taken the undo from a step, so the records say how many are owed.
        self.undos_owed = sum(
            each.has_undo and each.status == Status.SUCCEEDED for each in self.records.values()
        )

    def record_for(self, name: str, kind: str, digest: str = "", earlier_names: Sequence[str] = ()) -> Record:
        """Return the record of the function's next call of this name, or a new one that is not yet saved."""
        self._calls[name] += 1
        number = self._calls[name]
        found = (self.records.get((each, number)) for each in (name, *earlier_names))
        if record := next(filter(None, found), None):
            if (record.kind, record.digest) != (kind, digest):
                self.fail(
                    f"The step {name!r} (its call number {number}) has other arguments than those on record. "
                    "Work them out from the run's options and the results of steps alone. If a deploy has "
                    "added this call, give it another name."
                )
            return record
        if len(self.records) >= MAX_STEPS and not self.undoing:
            self.fail(f"A run records at most {MAX_STEPS:,} steps, and {name!r} would be one more.")
        return self.records.setdefault((name, number), Record(name, number, kind, digest))

    def is_settled(self, record: Record) -> bool:
        """Whether the call has its answer for good. Otherwise the caller may now do it."""
        # Only a resumed run, which has a new task, tries the failure that ended it again.
        is_same_task = record.task_id == self.task.id
        if record.status in (Status.SUCCEEDED, Status.FAILED) or (
            record.status == Status.FATAL and is_same_task
        ):
            return True
        if self.undoing and record.kind != recorded.Kind.UNDO:
            if record.status != Status.FATAL:
                self._pass_over(record)
            return True
        self.stop_if_cancelled()
        if db.process_is_stopping():  # So a deploy waits for one step, and not for the whole run.
            self.unwind(outcomes.handed_over(self.task))
        return False

    def _pass_over(self, record: Record) -> None:
        """An undoing starts no call. But a deploy may have added this one before a step that has an undo.

        So it is answered with None. Should that lead the function astray, the digests of later calls tell.
        """
        self._passed_over += 1
        if len(self.undos) >= self.undos_owed or self._passed_over > MAX_STEPS:
            self.unwind()
        record.status, record.has_undo = Status.SUCCEEDED, False  # It is not saved.

    def progress(self, done: float, total: float | None) -> None:
        self.task.progress(done, total)

    def stop_if_cancelled(self) -> None:
        if self.task.cancelled:
            self.unwind(outcomes.cancelled(self.task))

    def answer(self, record: Record) -> object:
        """Every pass gets the same: the result as it comes back from JSON, or the failure as `CallFailed`."""
        self._last_answered = record
        if record.status != Status.SUCCEEDED:
            raise CallFailed(record.name, record.error_name, record.error, record.number)
        return None if record.result is None else codec.decode(record.result)

    def save(self, record: Record, status: str) -> None:
        record.status = status
        if not recorded.save(record, self.task):
            # Either another worker has the task, and this outcome will be refused. Or the record was stored
            # by a write whose reply got lost, and the next pass will find it.
            self.unwind(outcomes.not_started(self.task))

    def unwind(self, outcome: Outcome | None = None) -> NoReturn:
        self.is_unwinding, self.outcome = True, outcome
        raise Unwind

    def fail(self, reason: str) -> NoReturn:
        self.unwind(outcomes.given_up(self.task, reason))

    def outcome_of(self, error: Exception) -> Outcome | None:
        """If the function has raised because one of its calls failed, that failure ends the run."""
        if not (record := self._failure_behind(error)):
            return None
        record.status = Status.FATAL
        recorded.save(record, self.task)
        outcome = outcomes.given_up(self.task, error)
        outcome.traceback = "\n".join(filter(None, [record.traceback, outcome.traceback]))
        return outcome

    def _failure_behind(self, error: BaseException | None) -> Record | None:
        """A failure that was merely being handled counts only if the function has made no call since.

        Suppose that it catches a declined card, sends an invoice instead, and then trips over a bug of its
        own. Resuming must not charge the card as well.
        """
        is_cause, seen = True, set()
        while error is not None and id(error) not in seen:
            seen.add(id(error))
            if isinstance(error, CallFailed) and (record := self.records.get((error.step, error.number))):
                return record if is_cause or record is self._last_answered else None
            is_cause &= error.__cause__ is not None
            error = error.__cause__ or error.__context__
        return None
