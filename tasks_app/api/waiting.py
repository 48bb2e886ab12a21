"""Waiting for what workers are doing: on the caller's thread, or as a coroutine."""

import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, TypeVar

from tasks_app.api import asynchronous, context
from tasks_app.core.durations import Duration, to_seconds
from tasks_app.core.progress import Progress
from tasks_app.engine import queues
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.rings import wakeups
from tasks_app.engine.watching import NOTHING, Waiter, Watch
from tasks_app.exceptions import BelfryError, WaitTimeout, WrongState

K = TypeVar("K")
V = TypeVar("V")

WARN_SECONDS = 3.0

logger = logging.getLogger("belfry")


class Update(NamedTuple):
    """How a task, a batch or a workflow run stands."""

    status: str
    progress: Progress | None = None
    output: str | None = None
    is_over: bool = False


def checked_timeout(timeout: object) -> float | None:
    return None if timeout is None else to_seconds("The timeout", timeout)


def wait_for(is_over: Callable[[], bool], timeout: Duration | None, subject: str) -> None:
    """Ask the database, eagerly at first, until something that workers are doing is over."""
    wait = _Wait(subject, timeout)
    while not is_over():
        wait.refuse_before_commit()
        wait.check_timeout()
        wait.warn_of_deadlock()
        time.sleep(min(0.002 + wait.waited / 10, 0.25))


async def answer(
    watch: Watch[K, V], key: K, subject: str, timeout: Duration | None = None, seen: V = NOTHING
) -> V:
    """Like `wait_for`, with no thread or connection. Return the first answer that is not `seen`."""
    wait = _Wait(subject, timeout)

    def look_as_caller() -> V:
        """What the caller's open transaction has done, as in a test, no other connection can see."""
        if not db.in_transaction():
            asynchronous.release_connection()
            return seen
        if (found := watch.look({key}).get(key, seen)) == seen:
            wait.refuse_before_commit()
        return found

    if (found := await asynchronous.call(look_as_caller)) != seen:
        return found
    with Waiter(watch, key, seen) as waiter:
        while not await waiter.wait(wait.seconds_to_next_check()):
            wait.check_timeout()
            with db_errors.suppress_transient():
                await asynchronous.call(wait.warn_of_deadlock)
        return waiter.answer.result()


async def updates(
    watch: Watch[K, Update | None], key: K, subject: str, missing: BelfryError
) -> AsyncIterator[Update]:
    """Yield how something stands, and again whenever that has changed, until it is over."""
    update = await answer(watch, key, subject)
    while update:
        yield update
        if update.is_over:
            return
        update = await answer(watch, key, subject, seen=update)
    raise missing


class _Wait:
    def __init__(self, subject: str, timeout: Duration | None) -> None:
        self._subject = subject
        self._timeout = checked_timeout(timeout)
        self._began = time.monotonic()
        self._task = context.running.get()
        self._next_warning = WARN_SECONDS

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    def seconds_to_next_check(self) -> float | None:
        left = None if self._timeout is None else self._timeout - self.waited
        return min(WARN_SECONDS if left is None else left, WARN_SECONDS) if self._task else left

    def refuse_before_commit(self) -> None:
        if wakeups.awaits_commit():
            raise WrongState(
                f"{self._subject} cannot be awaited before the transaction that enqueued it commits."
            )

    def check_timeout(self) -> None:
        if self._timeout is not None and self.waited >= self._timeout:
            raise WaitTimeout(f"{self._subject} is not over after {self._timeout:g} s.")

    def warn_of_deadlock(self) -> None:
        task, subject = self._task, self._subject
        if not (task and self.waited >= self._next_warning and queues.with_ready_tasks()):
            return
        self._next_warning = 4 * self.waited
        text = (
            f"Task {task.type} #{task.id} waits for {subject[0].lower()}{subject[1:]}, and other work has "
            "not started. If every worker is full of tasks that wait, none can end. "
            "Use a workflow or a batch."
        )
        logger.warning("%s", text)
        if task.output is None:
            task.publish_output(text)
