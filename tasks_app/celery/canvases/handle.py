"""What users get for a canvas."""

from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Self

from tasks_app.api import asynchronous, waiting
from tasks_app.api.asynchronous import async_form
from tasks_app.api.handles import TaskHandle
from tasks_app.api.waiting import Update, wait_for
from tasks_app.celery.canvases.snapshot import CanvasSnapshot, CanvasStatus, Part, PartState, id_for
from tasks_app.celery.controlling import retrying, revocations
from tasks_app.core.durations import Duration
from tasks_app.core.notation import parse_id
from tasks_app.core.progress import Progress
from tasks_app.engine import control
from tasks_app.engine.watching import SLOW_POLL_SECONDS, Watch
from tasks_app.exceptions import BelfryError, InvalidInput, WrongState


@dataclass(frozen=True)
class Canvas:
    """A chain, a group or a chord that Celery has sent. It holds only the id, as a `TaskHandle` does."""

    id: int

    def __post_init__(self) -> None:
        if (number := parse_id(str(self.id))) is None:
            raise InvalidInput(f"A canvas's id is a whole number, not {self.id!r}. See `Canvas.of`.")
        object.__setattr__(self, "id", number)

    @classmethod
    def of(cls, part: Any) -> Self:
        """Find it by an `AsyncResult`, a `GroupResult`, a `TaskHandle` or any of its ids in Celery."""
        result = part.async_result if isinstance(part, TaskHandle) else part
        if (canvas_id := id_for(celery_id := str(getattr(result, "id", result)))) is None:
            raise WrongState(f"No stored canvas has a call or a group with the id {celery_id}.")
        return cls(canvas_id)

    @property
    def status(self) -> CanvasStatus:
        return self._snapshot().status

    @property
    def parts(self) -> list[Part]:
        """Its calls in the order of their turns, with those that have not been sent."""
        return [part for stage in self._snapshot().stages() for part in stage]

    @property
    def counts(self) -> Counter[PartState]:
        return Counter(part.state for part in self._snapshot().parts.values())

    @property
    def failures(self) -> list[TaskHandle[Any]]:
        """The tasks that failed or were cancelled, and have not been retried. Errbacks do not count."""
        return [TaskHandle(part.task_id or 0) for part in self._snapshot().failures]

    def wait(self, timeout: Duration | None = None) -> CanvasStatus:
        """Return the status once it is no longer `running`. Raise WaitTimeout after `timeout`."""
        wait_for(lambda: self.status is not CanvasStatus.RUNNING, timeout, f"Canvas {self.id}")
        return self.status

    def resume(self) -> int:
        """Retry all its failures, or none if one is refused. Return how many."""
        with retrying.all_or_none():
            answers = control.retry_many([part.run_id or 0 for part in self._snapshot().failures])
            for answer in answers.values():
                if isinstance(answer, BelfryError):
                    raise answer
        return len(answers)

    def cancel(self) -> bool:
        """Stop the parts that wait or run, and keep the rest from starting. Return False if it was over."""
        if not (snapshot := self._snapshot()).is_under_way():
            return False
        stopped: set[tuple[str, int | None]] = set()
        # Since we looked, somebody may have retried a part, or a part may have replaced itself with others.
        while unfinished := {(part.id, part.task_id) for part in snapshot.unfinished} - stopped:
            revocations.revoke((part_id for part_id, _ in unfinished), terminate=True)
            stopped |= unfinished
            snapshot = CanvasSnapshot(self.id)
        return True

    async def aresult(self, timeout: Duration | None = None) -> CanvasStatus:
        """Like `wait`, for async code. It holds neither a thread nor a connection."""
        if (status := await waiting.answer(_ENDINGS, self.id, f"Canvas {self.id}", timeout)) is None:
            raise self._missing()
        return status

    def updates(self) -> AsyncIterator[Update]:
        """Yield its status and how many parts have succeeded: now, and at each change, until its end."""
        return waiting.updates(_UPDATES, self.id, f"Canvas {self.id}", self._missing())

    @classmethod
    async def aof(cls, part: Any) -> Self:
        return await asynchronous.call(cls.of, part)

    async def astatus(self) -> CanvasStatus:
        return await asynchronous.call(lambda: self.status)

    async def aparts(self) -> list[Part]:
        return await asynchronous.call(lambda: self.parts)

    async def acounts(self) -> Counter[PartState]:
        return await asynchronous.call(lambda: self.counts)

    async def afailures(self) -> list[TaskHandle[Any]]:
        return await asynchronous.call(lambda: self.failures)

    aresume = async_form(resume)
    acancel = async_form(cancel)

    def _missing(self) -> WrongState:
        return WrongState(f"There is no canvas {self.id}: it was rolled back, or its history was purged.")

    def _snapshot(self) -> CanvasSnapshot:
        if not (snapshot := CanvasSnapshot(self.id)).parts:
            raise self._missing()
        return snapshot


def _update_of(canvas_id: int) -> Update | None:
    if not (snapshot := CanvasSnapshot(canvas_id)).parts:
        return None
    states, status = [part.state for part in snapshot.parts.values() if not part.is_errback], snapshot.status
    done = Progress(states.count(PartState.SUCCEEDED), len(states))
    return Update(status, done, is_over=status is not CanvasStatus.RUNNING)


def _updates(ids: set[int]) -> dict[int, Update | None]:
    return {pk: _update_of(pk) for pk in ids}


def _endings(ids: set[int]) -> dict[int, CanvasStatus | None]:
    found = {pk: update for pk in ids if (update := _update_of(pk)) is None or update.is_over}
    return {pk: CanvasStatus(update.status) if update else None for pk, update in found.items()}


_ENDINGS = Watch(_endings, SLOW_POLL_SECONDS)
_UPDATES = Watch(_updates, SLOW_POLL_SECONDS)
