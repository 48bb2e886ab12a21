"""The task body that every system runs, and the record that it leaves.

The record is a sparse file that all processes map: a task writes to memory, and the kernel does the rest.
"""

import mmap
import os
import time
from functools import cache
from pathlib import Path

CAPACITY = 64_000_000


class Ledger:
    """How often each numbered task ran, and when it started by `time.monotonic`, which processes share."""

    def __init__(self, path: Path) -> None:
        with path.open("a+b") as file:
            file.truncate(CAPACITY * 9)
            self._memory = mmap.mmap(file.fileno(), 0)
        self.runs = memoryview(self._memory)[:CAPACITY]
        self.starts = memoryview(self._memory)[CAPACITY:].cast("d")

    def all_started(self, numbers: range) -> bool:
        return self._memory.find(b"\0", numbers.start, numbers.stop) == -1

    def start_times(self, numbers: range) -> "memoryview[float]":
        return self.starts[numbers.start : numbers.stop]

    def check_ran_once(self, numbers: range) -> None:
        runs = self._memory[numbers.start : numbers.stop]
        lost = runs.count(0)
        repeated = len(numbers) - lost - runs.count(1)
        if lost or repeated:
            raise RuntimeError(f"Of {len(numbers):,} tasks, {lost:,} never ran and {repeated:,} ran again.")


@cache
def current() -> Ledger:
    """The ledger of the site that this process belongs to."""
    return Ledger(Path(os.environ["BENCH_LEDGER"]))


def work(number: int, seconds: float = 0, padding: str = "") -> None:
    ledger = current()
    ledger.starts[number] = time.monotonic()
    ledger.runs[number] += 1
    if seconds:
        time.sleep(seconds)
