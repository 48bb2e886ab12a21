"""What users get for a canvas."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from tasks_app.api.handles import TaskHandle
from tasks_app.api.waiting import wait_for
from tasks_app.celery import revocations
from tasks_app.celery.canvases.progress import LIVE, CanvasStatus, Part, PartState, Progress, id_for
from tasks_app.core.durations import Duration
from tasks_app.core.notation import parse_id
from tasks_app.engine import control, db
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
        return self._progress().status

    @property
    def parts(self) -> list[Part]:
        """Its calls in the order of their turns, with those that have not been sent."""
        return [part for stage in self._progress().stages() for part in stage]

    @property
    def counts(self) -> Counter[PartState]:
        return Counter(part.state for part in self._progress().parts.values())

    @property
    def failures(self) -> list[TaskHandle[Any]]:
        """The tasks that failed or were cancelled, and have not been retried. Errbacks do not count."""
        return [TaskHandle(part.task_id or 0) for part in self._progress().failures]

    def wait(self, timeout: Duration | None = None) -> CanvasStatus:
        """Return the status once it is no longer `running`. Raise WaitTimeout after `timeout`."""
        wait_for(lambda: self.status is not CanvasStatus.RUNNING, timeout, f"Canvas {self.id}")
        return self.status

    def resume(self) -> int:
        """Retry all its failures, or none if one is refused. Return how many."""
        with db.transaction():
            answers = control.retry_many([part.run_id or 0 for part in self._progress().failures])
            for answer in answers.values():
                if isinstance(answer, BelfryError):
                    raise answer
        return len(answers)

    def cancel(self) -> bool:
        """Stop the parts that wait or run, and keep the rest from starting. Return False if it was over."""
        if not (progress := self._progress()).is_under_way():
            return False
        unfinished = LIVE | {PartState.UNSENT, PartState.IGNORED}
        ids = [
            part.id for part in progress.parts.values() if part.state in unfinished and not part.is_errback
        ]
        revocations.revoke(ids, terminate=True)
        return True

    def _progress(self) -> Progress:
        if not (progress := Progress(self.id)).parts:
            raise WrongState(f"There is no canvas {self.id}: it was rolled back, or its history was purged.")
        return progress
