"""A few bytes of shared memory in which a pool process shows upkeep what it is doing.

Upkeep can read them whatever the task does, even if it never releases the GIL or has killed its process.
"""

import mmap
import os
import signal
from enum import IntEnum
from pathlib import Path
from typing import Self

STOP_SIGNAL = signal.SIGUSR2

_TOKEN, _TASK, _DEADLINE, _STOP_TOKEN, _STOP_TASK, _STOP_REASON, _SLOTS = range(7)


class Reason(IntEnum):
    TIMEOUT = 1
    CANCEL = 2
    LOCK_LOST = 3


class Board:
    """The process writes its claim and its task; upkeep writes only the order to stop."""

    def __init__(self, memory: mmap.mmap | bytearray | None = None) -> None:
        self._slots = memoryview(memory or bytearray(8 * _SLOTS)).cast("q")

    @classmethod
    def create(cls, folder: Path) -> Self:
        draft = folder / f"{os.getpid()}.new"
        draft.write_bytes(bytes(8 * _SLOTS))
        return cls.open(draft.rename(draft.with_suffix("")))

    @classmethod
    def open(cls, path: Path) -> Self:
        with path.open("r+b") as file:
            return cls(mmap.mmap(file.fileno(), 0))

    @property
    def token(self) -> int:
        """That of the claim being taken, run or settled, or 0."""
        return self._slots[_TOKEN]

    @token.setter
    def token(self, token: int) -> None:
        self._slots[_TOKEN] = token

    def begin(self, task_id: int, deadline: float) -> None:
        """Show a task as running, with its deadline by time.monotonic(), or 0."""
        self._slots[_DEADLINE] = int(deadline * 1000)
        self._slots[_TASK] = task_id

    def end(self) -> None:
        self._slots[_TASK] = 0

    def current(self) -> tuple[int, int, float]:
        """Return the token, the running task's id (or 0) and its deadline, all of one moment."""
        while True:
            token, task_id, deadline = self._slots[_TOKEN], self._slots[_TASK], self._slots[_DEADLINE]
            if (token, task_id) == (self._slots[_TOKEN], self._slots[_TASK]):
                return token, task_id, deadline / 1000

    def order_stop(self, token: int, task_id: int, reason: Reason) -> None:
        self._slots[_STOP_REASON] = reason
        self._slots[_STOP_TASK] = task_id
        self._slots[_STOP_TOKEN] = token

    def stop_order(self) -> Reason | None:
        """Return why the running task must stop, if it must."""
        slots = self._slots
        ordered = slots[_TASK] and (slots[_STOP_TOKEN], slots[_STOP_TASK]) == (slots[_TOKEN], slots[_TASK])
        return Reason(slots[_STOP_REASON]) if ordered else None
