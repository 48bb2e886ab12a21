"""The task that the calling code is part of."""

from contextvars import ContextVar

from tasks_app.engine.claimed import ClaimedTask
from tasks_app.exceptions import WrongState

running: ContextVar[ClaimedTask | None] = ContextVar("running", default=None)


def current_task() -> ClaimedTask:
    """Return the task that is running, with its `id`, `type`, `name`, `attempt` and `headers`."""
    if (task := running.get()) is None:
        raise WrongState("current_task() works only inside a task that Belfry is running.")
    return task
