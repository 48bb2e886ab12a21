"""What the place in which a task runs does for a workflow's steps."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

from tasks_app.core.options import TaskOptions
from tasks_app.core.registry import TaskType


class RunsSteps(TaskType):
    """Within such a task, `step_runner` is set."""


class TimesItsSteps(RunsSteps):
    """A timeout does not fail such a task. It starts again, and counts the timeout against that step."""


class StepRunner(Protocol):
    def call(self, step: Callable[[], object]) -> object:
        """Call a plain or an `async` function to its end. An order to stop the task interrupts it."""

    def timeout_of(self, options: TaskOptions) -> float | None:
        """How long a task with these options would be given."""

    def set_timeout(self, seconds: float | None) -> None:
        """Give the task so many seconds from now, or with None lift its deadline."""


step_runner: ContextVar[StepRunner] = ContextVar("step_runner")
