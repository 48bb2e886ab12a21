"""The task that the calling code is part of."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol

from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask, with_encryption
from tasks_app.exceptions import WrongState


class Promise(Protocol):
    """The side of a `concurrent.futures.Future` that whoever does the work sees."""

    def set_running_or_notify_cancel(self) -> bool: ...
    def set_result(self, result: Any) -> None: ...
    def set_exception(self, exception: BaseException | None) -> None: ...


class SyncThread(Protocol):
    """The one thread on which a coroutine's task makes all its synchronous calls."""

    def start(self, call: Callable[[], object], outcome: Promise) -> None: ...


sync_thread: ContextVar[SyncThread] = ContextVar("sync_thread")
running: ContextVar[ClaimedTask | None] = ContextVar("running", default=None)


def is_encrypted(chosen: bool | None) -> bool:
    """Whether a call with this option `encrypt` is. Without a choice, it takes after the running task."""
    if chosen is not None:
        return chosen
    return (task := running.get()) is not None and bool(task.options.encrypt)


def inheriting(call: NewTask) -> NewTask:
    """Return the call with the encryption that it gets from the running task."""
    return with_encryption(call) if call.options.encrypt is None and is_encrypted(None) else call


def current_task() -> ClaimedTask:
    """Return the task that is running, with its `id`, `type`, `name`, `attempt` and `headers`."""
    if (task := running.get()) is None:
        raise WrongState("current_task() works only inside a task that Belfry is running.")
    return task
