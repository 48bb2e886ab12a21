"""Keeping calls back, for whoever stores them in one transaction with something else."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from msgspec.structs import replace

from tasks_app.celery import database
from tasks_app.celery.canvases.recording import Recorder
from tasks_app.celery.messages import HEADER, Message
from tasks_app.core import codec
from tasks_app.core.masking import SHOWN_HEADER, masked_text, named_json
from tasks_app.engine.enqueueing.enqueue import apply_middleware
from tasks_app.engine.tasks.new_tasks import NewTask, Owner, batch_owner, encrypted_now
from tasks_app.engine.tasks.outcomes import public_error


class CallCollector:
    is_encrypted = False  # Whether the calls that it is offered inherit encryption from one another.

    def __init__(self) -> None:
        self.calls: list[NewTask] = []

    def continues(self, headers: Mapping[str, Any]) -> bool:
        """Whether the message is the next attempt of a stored task, which stays stored."""
        return False

    def decides_canvas_of(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> bool:
        """Whether it decides which canvas a message belongs to. It must, for all that it will take."""
        return True

    def is_callers_own(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> bool:
        """Whether a rollback should drop the message. It must not drop the retry of a task that failed."""
        return not self.decides_canvas_of(headers, canvas)

    def recorder_for(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> Recorder | None:
        """For a message whose canvas it decides. Without one, the message carries it, as on Celery."""
        return None

    def batch_for(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> Owner | None:
        """The batch that a message joins, because it follows one of that batch's members."""
        return None

    def take(self, call: NewTask, headers: Mapping[str, Any]) -> bool:
        self.calls.append(call)
        return True


class SuccessorCollector(CallCollector):
    """Holds the calls that follow a task's ending. The middleware sees them now, in that task's context."""

    def __init__(self, sender: Message | None, batch_id: int | None = None) -> None:
        super().__init__()
        self._sender, self._batch_id = sender, batch_id
        self._recorder: Recorder | None = None

    @property
    def recorder(self) -> Recorder:
        """Most tasks send nothing, and need none."""
        if self._recorder is None:
            self._recorder = Recorder.after(self._sender) if self._sender else Recorder()
        return self._recorder

    def recorder_for(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> Recorder | None:
        return self.recorder

    def batch_for(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> Owner | None:
        return (
            batch_owner(self._batch_id)
            if self._batch_id and self.decides_canvas_of(headers, canvas)
            else None
        )

    def pop_calls(self) -> list[NewTask]:
        """Give up the calls, ready to be stored. Whatever they need of their canvas is written now."""
        calls, self.calls = self.calls, []
        if (recorder := self._recorder) is None:
            return calls
        return (
            database.outside_task_transaction(lambda: recorder.save(calls))
            if recorder.must_write(calls)
            else recorder.save(calls)
        )

    def take(self, call: NewTask, headers: Mapping[str, Any]) -> bool:
        try:
            call = apply_middleware(call)
        except Exception as error:
            call = _refused(call, error)
        return super().take(encrypted_now(call), headers)


def _refused(call: NewTask, error: Exception) -> NewTask:
    """No caller is there to hear of a refusal. So the call is stored, and fails with it without starting."""
    cause = public_error(error) if call.options.encrypt else repr(error)
    reason = masked_text(f"Middleware refused this call: {cause}", named_json(call.type, call.data), 1000)
    headers = {**call.headers, HEADER: {**call.headers[HEADER], "refusal": reason}}
    return replace(call, headers=headers, has_met_middleware=True)


def context_in(headers: codec.Object | None) -> codec.Object:
    """Return those of a task's headers that middleware gave it."""
    return {name: value for name, value in (headers or {}).items() if name not in (HEADER, SHOWN_HEADER)}


current_collector: ContextVar[CallCollector | None] = ContextVar("collector", default=None)


@contextmanager
def collecting_calls(collector: CallCollector | None = None) -> Iterator[list[NewTask]]:
    """Collect the calls that the block would store."""
    outer = current_collector.set(collector := collector or CallCollector())
    try:
        yield collector.calls
    finally:
        current_collector.reset(outer)
