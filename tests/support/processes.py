"""A child process with a log, which can be stopped, killed or frozen together with its descendants."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import psutil

from tests.support.waiting import wait_until

# Inherited by all descendants, so that they can be found after their parent has died.
FAMILY = "BELFRY_TEST_FAMILY"


def is_running(process):
    """Whether a process, or a process id, is alive. A zombie is not."""
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _tracks(process):
    with suppress(psutil.Error):
        return any("_tracker import main" in word for word in process.cmdline())
    return False


class Process:
    def __init__(self, command, log_path, env=None, **options):
        self.command = [str(word) for word in command]
        self.log_path = Path(log_path)
        self._family = uuid4().hex
        self.log_path.touch()
        self._log_start = self.log_path.stat().st_size
        self.popen = self._launch({**(os.environ if env is None else env), FAMILY: self._family}, **options)
        self.pid = self.popen.pid
        self._main = psutil.Process(self.pid)
        self._born = self._main.create_time()

    @property
    def log(self):
        """All that it has written so far, to either stream."""
        return self.log_path.read_bytes()[self._log_start :].decode(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def wait_until(self, condition, timeout=60):
        """Like `waiting.wait_until`, but give up as soon as the process has ended."""

        def check():
            running = self.running
            value = condition()
            assert value or running, f"{self.command} ended with {self.popen.poll()}:\n{self.log}"
            return value

        return wait_until(check, timeout)

    def wait_for_log(self, text, timeout=60):
        self.wait_until(lambda: text in self.log, timeout)

    def wait(self, timeout=60):
        return self.popen.wait(timeout)

    def children(self, recursive=True):
        """Its living descendants, as psutil processes, but for the helper that spawning brings along."""
        # In a long campaign its id may have gone to another process, whose children psutil would list.
        if not is_running(self._main):
            return []
        with suppress(psutil.NoSuchProcess):
            return [each for each in self._main.children(recursive) if is_running(each) and not _tracks(each)]
        return []

    def family(self):
        """The process and all that it started, orphans included, as far as they are alive."""
        marked = [process for process in psutil.process_iter() if self._is_marked(process)]
        return list(filter(is_running, dict.fromkeys([self._main, *self.children(), *marked])))

    def signal(self, number):
        """Signal the main process alone."""
        self.popen.send_signal(number)

    def stop(self, timeout=60):
        """Ask for a warm shutdown, and return the exit status."""
        self.signal(signal.SIGTERM)
        try:
            return self.wait(timeout)
        except subprocess.TimeoutExpired:
            self.signal(signal.SIGABRT)  # A fork then logs where each of its threads is.
            self.wait()
            raise

    def kill(self):
        """SIGKILL the whole family, as a power cut would. `signal(SIGKILL)` spares the descendants."""
        wait_until(lambda: not self._signal_family(signal.SIGKILL))
        self.wait()

    def freeze(self):
        self._signal_family(signal.SIGSTOP)

    def thaw(self):
        self._signal_family(signal.SIGCONT)

    def _launch(self, env, **options):
        with self.log_path.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(self.command, env=env, start_new_session=True, **streams, **options)

    def _is_marked(self, process):
        try:
            return process.create_time() >= self._born and process.environ().get(FAMILY) == self._family
        except psutil.Error:
            return False

    def _signal_family(self, number):
        family = self.family()
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return family
