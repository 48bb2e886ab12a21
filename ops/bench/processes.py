"""A started program together with its descendants."""

import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """With that of their children that have ended."""
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


class Program:
    """Runs `python -m ARGUMENTS`, with its output in `log`."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.name = " ".join(arguments)
        self.log = log
        with log.open("wb") as output:
            self._root = subprocess.Popen(
                [sys.executable, "-m", *arguments],
                env=environment,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self._root.poll() is None

    def cpu_seconds(self) -> float:
        return cpu_seconds(self._family())

    def megabytes(self) -> float:
        """The proportional set size, which counts a page shared after a fork once, without the ledger."""
        areas = (area for process in self._family() for area in process.memory_maps())
        return float(sum(area.pss for area in areas if Path(area.path).name != "ledger")) / 1e6

    def is_quiet(self) -> bool:
        """Whether it uses next to no CPU over a quarter of a second, as it does once it has started up."""
        before = self.cpu_seconds()
        time.sleep(0.25)
        return self.cpu_seconds() - before < 0.025

    @contextmanager
    def frozen(self) -> Iterator[None]:
        family = self._family()
        for process in family:
            process.suspend()
        try:
            yield
        finally:
            for process in family:
                process.resume()

    def kill(self) -> None:
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._root.wait()

    def _family(self) -> list[psutil.Process]:
        if not self.running:
            return []
        root = psutil.Process(self._root.pid)
        return [root, *root.children(recursive=True)]
