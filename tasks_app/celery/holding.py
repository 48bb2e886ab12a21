"""Keeping calls back, for whoever stores them in one transaction with something else."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tasks_app.engine.new_tasks import NewTask


class Holder:
    def __init__(self) -> None:
        self.calls: list[NewTask] = []

    def continues(self, headers: Mapping[str, Any]) -> bool:
        """Whether the message is the next attempt of a stored task, which stays stored."""
        return False

    def take(self, call: NewTask, headers: Mapping[str, Any]) -> bool:
        self.calls.append(call)
        return True


holder: ContextVar[Holder | None] = ContextVar("holder", default=None)


@contextmanager
def holding() -> Iterator[list[NewTask]]:
    """Collect the calls that the block would store."""
    outer = holder.set(collector := Holder())
    try:
        yield collector.calls
    finally:
        holder.reset(outer)
