"""Shared memory in which each process of a worker shows what it is running.

Upkeep can read it whatever a task does, even if that never releases the GIL or has killed its process. It has
no name on any disk, so nothing can clean it away. Every cell has one writer at a time.
"""

import fcntl
import mmap
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from billiard.reduction import DupFd

from tasks_app.core.options import MAX_PER_PROCESS

STOP_SIGNAL = signal.SIGUSR2

_HEADER = 8
_TASK, _TOKEN, _BEGAN, _DEADLINE, _TRAITS, _STOP_TASK, _STOP_TOKEN, _STOP_REASON = range(_SLOT := 8)
_PROCESS = _HEADER + (MAX_PER_PROCESS + 1) * _SLOT

# A slot's traits.
ONCE = 1  # Its task must not start twice.
WAITS = 2  # It only waits for another program, so it cannot have crashed the process.


class Stopping(IntEnum):
    NO = 0
    WARM = 1  # Running tasks may finish.
    COLD = 2


class Reason(IntEnum):
    TIMEOUT = 1
    CANCEL = 2
    LOCK_LOST = 3
    SHUTDOWN = 4


class _Cell:
    def __init__(self, index: int) -> None:
        self._index = index

    def __get__(self, view: "_View", owner: type) -> int:
        return view.cells[self._index]

    def __set__(self, view: "_View", value: int) -> None:
        view.cells[self._index] = value


class _View:
    def __init__(self, cells: memoryview) -> None:
        self.cells = cells


class Running(NamedTuple):
    slot: int
    id: int
    token: int
    began: float  # By time.monotonic(), like the deadline, which is 0 if there is none.
    deadline: float
    traits: int


class SlotRow(_View):
    def begin(self, task_id: int, token: int, began: float, timeout: float | None, traits: int) -> None:
        cells = self.cells
        cells[_TOKEN] = token
        cells[_BEGAN] = int(began * 1000)
        cells[_DEADLINE] = int((began + timeout) * 1000) + 1 if timeout else 0
        cells[_TRAITS] = traits
        cells[_TASK] = task_id

    def set_timeout(self, seconds: float | None) -> None:
        self.cells[_DEADLINE] = _milliseconds() + int(seconds * 1000) + 2 if seconds else 0

    def end(self) -> None:
        self.cells[_TASK] = 0

    def pause(self) -> None:
        """Stop the clock of a task that waits for another's fault. A negative deadline is the time left."""
        if self.cells[_DEADLINE] > 0:
            self.cells[_DEADLINE] = min(_milliseconds() - self.cells[_DEADLINE], -1)

    def resume(self) -> None:
        if self.cells[_DEADLINE] < 0:
            self.cells[_DEADLINE] = _milliseconds() - self.cells[_DEADLINE]

    def order_stop(self, task: Running, reason: Reason) -> None:
        self.cells[_STOP_REASON] = reason
        self.cells[_STOP_TASK] = task.id
        self.cells[_STOP_TOKEN] = task.token

    def shows(self, task: Running) -> bool:
        return (self.cells[_TOKEN], self.cells[_TASK]) == (task.token, task.id)

    def stop_order(self) -> Reason | None:
        """Return why the running task must stop, if it must."""
        cells = self.cells
        ordered = cells[_TASK] and (cells[_STOP_TOKEN], cells[_STOP_TASK]) == (cells[_TOKEN], cells[_TASK])
        return Reason(cells[_STOP_REASON]) if ordered else None


class ProcessRows(_View):
    """A process's part of the board. Slot 0 is its main thread."""

    pid = _Cell(0)
    holder = _Cell(1)  # What the tokens of its claims begin with, while it may hold any.
    slots_used = _Cell(2)
    started = _Cell(3)  # Tasks so far, with those of the processes that had these rows before.
    pulse = _Cell(4)  # When its tasks could last make progress, in milliseconds.
    orders = _Cell(5)  # Upkeep changes this with every order to stop.
    stuck = _Cell(6)  # How many of its tasks have outlasted their grace.

    def __init__(self, cells: memoryview | None = None, index: int = 0) -> None:
        super().__init__(cells or memoryview(bytearray(8 * (_HEADER + _SLOT))).cast("q"))
        self.index = index

    def slot(self, number: int) -> SlotRow:
        return SlotRow(self.cells[_HEADER + number * _SLOT :][:_SLOT])

    def new_slot(self) -> SlotRow:
        self.slots_used += 1
        return self.slot(self.slots_used - 1)

    def running(self) -> list[Running]:
        """Return each running task, with the cells that it had at one moment."""
        used = self.cells[_HEADER : _HEADER + self.slots_used * _SLOT]
        columns = [
            used[column::_SLOT].tolist() for column in (_TASK, _TOKEN, _BEGAN, _DEADLINE, _TRAITS, _TASK)
        ]
        return [
            Running(slot, task_id, token, began / 1000, max(deadline, 0) / 1000, traits)
            for slot, (task_id, token, began, deadline, traits, still) in enumerate(
                zip(*columns, strict=True)
            )
            if task_id and task_id == still
        ]

    def beat(self) -> None:
        self.pulse = _milliseconds()

    def clear(self) -> None:
        """Free a dead process's rows for another."""
        for number in range(self.slots_used):
            self.slot(number).end()
        self.holder = self.slots_used = self.stuck = self.pid = 0


class Board(_View):
    """A forked process inherits it, and a spawned one gets it among its arguments."""

    stopping = _Cell(0)
    news = _Cell(1)  # Changes whenever a queue is known to have work.
    queues_wait = _Cell(2)  # For a process, while none is working on them.
    messages_wait = _Cell(3)  # Celery's own, for a process.
    is_closed = _Cell(4)
    queue_changes = _Cell(5)  # How often remote control has changed what the worker serves.
    _processes_used = _Cell(6)

    def __init__(self, name: str, processes: int, handle: Any = None) -> None:
        boards[name] = self
        self._name = name
        self._processes = processes
        size = 8 * (_HEADER + processes * _PROCESS)  # Only the pages that are used take memory.
        if handle:
            self._file = handle.detach()
        else:
            with tempfile.TemporaryFile(prefix="belfry-") as file:
                file.truncate(size)
                self._file = os.dup(file.fileno())
        super().__init__(memoryview(mmap.mmap(self._file, size)).cast("q"))

    def __reduce__(self) -> tuple[type["Board"], tuple[str, int, Any]]:
        return Board, (self._name, self._processes, DupFd(self._file))

    def join(self) -> ProcessRows:
        """Take free rows for this process. Their lock shows that it lives, and the kernel frees it."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self._processes)
        try:
            rows = next(rows for rows in map(self._rows, range(self._processes)) if not rows.pid)
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, rows.index)
            self._processes_used = max(self._processes_used, rows.index + 1)
            rows.pid = os.getpid()
            return rows
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN, 1, self._processes)

    def processes(self) -> Iterator[ProcessRows]:
        return (rows for rows in map(self._rows, range(self._processes_used)) if rows.pid)

    def is_alive(self, rows: ProcessRows) -> bool:
        if rows.pid == os.getpid():
            return True
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rows.index)
        except OSError:
            return True
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, rows.index)
        return False

    def running(self) -> list[tuple[int, Running]]:
        """Return every running task with the pid of its process."""
        return [(rows.pid, task) for rows in self.processes() for task in rows.running()]

    def started(self) -> int:
        return sum(self._rows(index).started for index in range(self._processes_used))

    def tell_news(self) -> None:
        self.news = time.monotonic_ns()

    def _rows(self, index: int) -> ProcessRows:
        return ProcessRows(self.cells[_HEADER + index * _PROCESS :][:_PROCESS], index)


boards: dict[str, Board] = {}  # Those that this process has, by their workers' ids.


def _milliseconds() -> int:
    return int(time.monotonic() * 1000)
