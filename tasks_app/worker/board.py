"""Shared memory in which each process of a worker shows what it is running.

Upkeep can read it whatever a task does, even if that never releases the GIL or has killed its process. It has
no name on any disk, so nothing can clean it away. Every cell has one writer at a time.
"""

import fcntl
import json
import mmap
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from typing import Any, NamedTuple

from billiard.reduction import DupFd

from tasks_app.core.options import MAX_PER_PROCESS
from tasks_app.worker.pipes import Pipe
from tasks_app.worker.ready_queues import ReadyQueues

STOP_SIGNAL = signal.SIGUSR2

_HEADER = 8
_TASK, _TOKEN, _BEGAN, _DEADLINE, _TRAITS, _STOP_TASK, _STOP_TOKEN, _STOP_REASON = range(_ROW := 8)
_PROCESS = _HEADER + (MAX_PER_PROCESS + 1) * _ROW

# Locks are on bytes of the board's file. These follow the one for each process's rows.
_JOINING, _READING_JOBS, _SERVED_QUEUES, _FIRST_PID = range(4)

# The traits of a running task.
AT_MOST_ONCE = 1  # It must not start twice.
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
    row_number: int
    id: int
    token: int
    began: float  # By time.monotonic(), like the deadline, which is 0 if there is none.
    deadline: float
    traits: int


class RunnerRow(_View):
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
    """A process's part of the board. It has a row for each runner, and row 0 is its main thread's."""

    pid = _Cell(0)
    token_prefix = _Cell(1)  # What the tokens of its claims begin with, while it may hold any.
    rows_used = _Cell(2)
    started = _Cell(3)  # Tasks so far, with those of the processes that had these rows before.
    pulse = _Cell(4)  # When its tasks could last make progress, in milliseconds.
    orders = _Cell(5)  # Upkeep changes this with every order to stop.
    stuck = _Cell(6)  # How many of its tasks have outlasted their grace.

    def __init__(self, cells: memoryview | None = None, index: int = 0) -> None:
        super().__init__(cells or memoryview(bytearray(8 * (_HEADER + _ROW))).cast("q"))
        self.index = index

    def row(self, number: int) -> RunnerRow:
        return RunnerRow(self.cells[_HEADER + number * _ROW :][:_ROW])

    def new_row(self) -> RunnerRow:
        self.rows_used += 1
        return self.row(self.rows_used - 1)

    def running(self) -> list[Running]:
        """Return each running task, with the cells that it had at one moment."""
        used = self.cells[_HEADER : _HEADER + self.rows_used * _ROW]
        columns = [
            used[column::_ROW].tolist() for column in (_TASK, _TOKEN, _BEGAN, _DEADLINE, _TRAITS, _TASK)
        ]
        rows = zip(*columns, strict=True)
        # The process may go on to its next task while we read, and we would then give the old task the new
        # one's token or deadline. So the id is read first and last, and the row counts only if they agree.
        return [
            Running(number, task_id, token, began / 1000, max(deadline, 0) / 1000, traits)
            for number, (task_id, token, began, deadline, traits, still) in enumerate(rows)
            if task_id and task_id == still
        ]

    def beat(self) -> None:
        self.pulse = _milliseconds()

    def clear(self) -> None:
        """Free a dead process's rows for another."""
        for number in range(self.rows_used):
            self.row(number).end()
        self.token_prefix = self.rows_used = self.stuck = self.pid = 0


class Board(_View):
    """A forked process inherits it, and a spawned one gets it among its arguments."""

    stopping = _Cell(0)
    messages_wait = _Cell(1)  # Celery's own, for a process.
    monitored_until = _Cell(2)  # Until when a monitor such as Flower wants events, by time.monotonic().
    is_closed = _Cell(3)
    queue_changes = _Cell(4)  # How often the main process has shown which queues the worker serves.
    _processes_used = _Cell(5)

    def __init__(
        self,
        worker_id: str,
        processes: int,
        handle: Any = None,
        pipes: tuple[ReadyQueues, Pipe] | None = None,
    ) -> None:
        boards[worker_id] = self
        self.worker_id, self.hostname = worker_id, worker_id.rpartition("/")[0]
        # A process that has become free for a message that waits writes to `vacancies`.
        self.ready_queues, self.vacancies = pipes or (ReadyQueues(), Pipe())
        self._processes = processes
        self._views: dict[int, ProcessRows] = {}
        self._size = size = 8 * (_HEADER + processes * _PROCESS)  # Only pages that are used take memory.
        if handle:
            self._file = handle.detach()
        else:
            with tempfile.TemporaryFile(prefix="belfry-") as file:
                file.truncate(size)
                self._file = os.dup(file.fileno())
        super().__init__(memoryview(mmap.mmap(self._file, size)).cast("q"))

    def __reduce__(self) -> tuple[type["Board"], tuple[Any, ...]]:
        pipes = self.ready_queues, self.vacancies
        return Board, (self.worker_id, self._processes, DupFd(self._file), pipes)

    def join(self) -> ProcessRows:
        """Take free rows for this process. Their lock shows that it lives, and the kernel frees it."""
        with self._locked(_JOINING):
            rows = next(rows for rows in map(self._rows, range(self._processes)) if not rows.pid)
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, rows.index)
            self._processes_used = max(self._processes_used, rows.index + 1)
            rows.pid = os.getpid()
            return rows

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

    def holds_tasks(self, pid: int) -> bool:
        return any(rows.token_prefix for rows in self.processes() if rows.pid == pid)

    @property
    def is_monitored(self) -> bool:
        return time.monotonic() < self.monitored_until

    def show_served_queues(self, worker: Any) -> None:
        """They follow the cells in the board's file, as a line of JSON."""
        fields = {name: getattr(worker, name) for name in ("queues", "excluded_queues", "celery_queues")}
        with self._locked(_SERVED_QUEUES):
            os.pwrite(self._file, f"{json.dumps(fields)}\n".encode(), self._size)
            self.queue_changes += 1

    def served_queues(self) -> dict[str, Any]:
        with self._locked(_SERVED_QUEUES):
            text = os.pread(self._file, os.fstat(self._file).st_size - self._size, self._size)
        return dict(json.loads(text.partition(b"\n")[0]))

    def occupy(self) -> None:
        """Keep the broker's messages from this process, except while it is `vacated`."""
        self._lock(_FIRST_PID + os.getpid(), fcntl.LOCK_EX)

    @contextmanager
    def vacated(self) -> Iterator[None]:
        self._lock(_FIRST_PID + os.getpid(), fcntl.LOCK_UN)
        if self.messages_wait:
            self.vacancies.write()
        try:
            yield
        finally:
            self.occupy()

    @contextmanager
    def reserved(self, pid: int) -> Iterator[bool]:
        """Yield whether a process is vacated. If so, it starts no stored task before the block ends."""
        try:
            self._lock(_FIRST_PID + pid, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
            return
        try:
            yield True
        finally:
            self._lock(_FIRST_PID + pid, fcntl.LOCK_UN)

    def reading_jobs(self, is_shared: bool) -> AbstractContextManager[None]:
        return self._locked(_READING_JOBS) if is_shared else nullcontext()

    @contextmanager
    def _locked(self, which: int) -> Iterator[None]:
        self._lock(which, fcntl.LOCK_EX)
        try:
            yield
        finally:
            self._lock(which, fcntl.LOCK_UN)

    def _lock(self, which: int, operation: int) -> None:
        fcntl.lockf(self._file, operation, 1, self._processes + which)

    def _rows(self, index: int) -> ProcessRows:
        if index not in self._views:
            self._views[index] = ProcessRows(self.cells[_HEADER + index * _PROCESS :][:_PROCESS], index)
        return self._views[index]


boards: dict[str, Board] = {}  # Those that this process has, by their workers' ids.


def _milliseconds() -> int:
    return int(time.monotonic() * 1000)
