"""For a task that runs steps one after another, each of which may have a timeout of its own."""

from collections.abc import Callable
from contextvars import ContextVar

from tasks_app.core.registry import TaskType


class TimesItsSteps(TaskType):
    """A timeout does not fail such a task. It starts again, and counts the timeout against that step."""


# Within such a task: it gives the task so many seconds from now, or with None lifts its deadline.
set_timeout: ContextVar[Callable[[float | None], None]] = ContextVar("set_timeout")
