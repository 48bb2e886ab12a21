"""Calling a workflow's steps within a task, so that they are stopped just as tasks are."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tasks_app.core.options import TaskOptions
from tasks_app.exceptions import Interrupted

if TYPE_CHECKING:
    from tasks_app.worker.execute import Slot


class SlotSteps:
    """The `StepRunner` of one attempt. It is made, and used, on the task's thread."""

    def __init__(self, slot: "Slot", timeout_of: Callable[[TaskOptions], float | None]) -> None:
        self._slot = slot
        self._interrupt_thread = slot.interrupt
        self._timeout_of = timeout_of

    def call(self, step: Callable[[], object]) -> object:
        # While an `async def` workflow runs, an order to stop cancels its coroutine. That would not reach a
        # plain step, which runs on this thread.
        slot, outer = self._slot, self._slot.interrupt
        try:
            slot.interrupt = self._interrupt_thread
            if slot.stopped_for:  # The order is given only once, and has come just before.
                raise Interrupted
            return slot.result_of(step())
        finally:
            slot.interrupt = outer

    def timeout_of(self, options: TaskOptions) -> float | None:
        return self._timeout_of(options)

    def set_timeout(self, seconds: float | None) -> None:
        self._slot.row.set_timeout(seconds)
