"""Running a program for a task, so that nothing which it starts can outlive a task that is cut short.

Many may run at once, each on a thread that an exception can interrupt between any two bytecodes. So the
task's thread waits only briefly, and never in `Event.wait` or `Popen.wait`, whose locks would stay held.
"""

import os
import pwd
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from functools import cache
from queue import Empty, SimpleQueue
from typing import IO, TypedDict

from tasks_app import conf
from tasks_app.api.context import current_task
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.jobs.steps import process_tree
from tasks_app.jobs.steps.base import StepFailed
from tasks_app.models.job_runs import COULD_NOT_RUN

PUBLISH_SECONDS = 1.0
LONGEST_WAIT = 0.1

# The watchdog reads the group's id from a pipe, and kills the program's processes when the pipe closes.
# The kernel closes it however the worker dies. Python is slow to start, so the group is stopped meanwhile,
# and is killed even if Python cannot start, as when a deploy has removed it.
_WATCH = """
read -r group || exit
read -r nothing
kill -s STOP -- "-$group"
"$@" "$group"
kill -s KILL -- "-$group"
"""
WATCHDOG = ["/bin/sh", "-c", _WATCH, "sh", sys.executable, "-P", process_tree.__file__]
# The program reports its own id, so there is no moment at which it runs unwatched.
LAUNCHER = ["/bin/sh", "-c", 'echo $$ >&2 && exec "$@" 2>&1', "sh"]

# A program inherits the signals that the worker ignores or blocks, and a shell may not take them back.
GNU_RESET = ["/usr/bin/env", "--default-signal"]
PYTHON_RESET = [
    sys.executable,
    "-ISc",
    """
import os, signal, sys
for number in signal.valid_signals():
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_SETMASK, [])
os.execv(sys.argv[1], sys.argv[1:])
""",
]


class _Identity(TypedDict, total=False):
    user: int
    group: int
    extra_groups: list[int]


class _Program:
    """A started program, with the beginning and the end of its output. Other threads wait for both."""

    def __init__(self, process: subprocess.Popen[bytes], output: IO[bytes], marker: str) -> None:
        self._process = process
        self._tree = process_tree.ProcessTree(process.pid, marker)
        self._edge = conf.OUTPUT_EDGE_BYTES.value
        self._kept = bytearray()
        self._size = 0
        self._output_ended = False
        self._lock = threading.Lock()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._reap, daemon=True).start()
        threading.Thread(target=self._read, args=[output], daemon=True).start()

    def follow(self) -> int:
        """Publish the output until the program exits, and return its code."""
        published = 0
        while not self._wait(self._has_exited, PUBLISH_SECONDS):
            if self._size > published:
                published = self._size
                current_task().publish_output(self.output())
        # Not for ever: a background process may hold the pipe. In parts, so that a stall costs only one.
        for _ in range(10):
            self._wait(self._is_over, PUBLISH_SECONDS / 10)
        return self._process.returncode

    def stop(self) -> None:
        """Give its processes time to clean up, but less than the task has before its own is killed."""
        self._tree.terminate()
        self._wait(lambda: self._is_over() and self._tree.has_ended(), conf.STOP_GRACE.value / 4)
        self._wait(self._has_exited, conf.STOP_GRACE.value / 4)
        self._tree.kill()
        self._wait(self._is_over, PUBLISH_SECONDS)

    def output(self) -> str:
        with self._lock:
            kept, left_out = self._kept.copy(), self._size - len(self._kept)
        if left_out:
            kept[self._edge : self._edge] = f"\n[… {left_out:,} bytes left out …]\n".encode()
        return kept.decode(errors="replace")

    def _has_exited(self) -> bool:
        return self._process.returncode is not None

    def _is_over(self) -> bool:
        return self._output_ended and self._has_exited()

    def _wait(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and (left := deadline - time.monotonic()) > 0:
            with suppress(Empty):
                self._wakeups.get(timeout=min(left, LONGEST_WAIT))
        return condition()

    def _reap(self) -> None:
        self._process.wait()
        self._wakeups.put(None)

    def _read(self, output: IO[bytes]) -> None:
        with output:
            while chunk := output.read(65536):
                with self._lock:
                    self._size += len(chunk)
                    self._kept += chunk
                    del self._kept[self._edge : -self._edge]
        self._output_ended = True
        self._wakeups.put(None)


def cannot_start(cause: str) -> StepFailed:
    current_task().exit_code = COULD_NOT_RUN
    return StepFailed(cause)


def account(run_as: str) -> pwd.struct_passwd | None:
    """Return the user that a program will run as. A container's own user may have no entry."""
    if not run_as:
        with suppress(KeyError):
            return pwd.getpwuid(os.geteuid())
        return None
    try:
        return pwd.getpwnam(run_as)
    except KeyError:
        raise cannot_start(f"There is no user {run_as!r} on this worker's host.") from None


def run(
    arguments: Sequence[str], *, env: Mapping[str, str], cwd: str = "", stdin: str = "", run_as: str = ""
) -> None:
    """Put the program's output and exit code on the running task's record. Raise unless the code is 0."""
    task, identity = current_task(), _identity(run_as)
    env = {**env, **_variables_of_run(task)}
    marker = secrets.token_hex(8)
    # In a session of its own, the watchdog survives a signal to the worker's whole group.
    with subprocess.Popen(
        [*WATCHDOG, marker], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as watchdog:
        (source, feed), (output, sink) = _pipe(identity), _pipe(identity)
        try:
            with source, sink:
                # Outside the task's trace, where Sentry would name a span after the command and its secrets.
                process = Context().run(
                    lambda: subprocess.Popen(
                        [*_signal_reset(), *LAUNCHER, *arguments],
                        stdin=source,
                        stdout=sink,
                        stderr=watchdog.stdin,
                        env={**env, process_tree.MARKER: marker},
                        cwd=cwd or None,
                        start_new_session=True,
                        **identity,
                    )
                )
        except OSError as error:
            with feed, output:
                place = f" in {cwd!r}" if cwd else ""
                user = f" as {run_as!r}" if identity else ""
                raise cannot_start(f"The command cannot start{place}{user}: {error.strerror}.") from None
        program = _Program(process, output, marker)
        try:
            threading.Thread(target=_write, args=[feed, stdin.encode()], daemon=True).start()
            code = program.follow()
        except BaseException:
            program.stop()
            watchdog.kill()
            raise
        finally:
            task.output = program.output()
        watchdog.kill()  # As under cron, what a finished command has left in the background goes on.
    task.exit_code = code if code >= 0 else 128 - code
    if code > 0:
        raise StepFailed(f"The command exited with code {code}.")
    if code < 0:
        raise StepFailed(f"The command was ended by signal {-code} ({signal.strsignal(-code)}).")


def _variables_of_run(task: ClaimedTask) -> dict[str, str]:
    """With their prefix, no parameter can stand in for a variable such as PATH."""
    variables = {"BELFRY_SLOT": slot.isoformat()} if (slot := task.slot) else {}
    for name, value in task.params.items():
        text = value if isinstance(value, str) else "" if value is None else as_json(value)
        variables[f"BELFRY_PARAM_{name.upper()}"] = text
    return variables


def _identity(run_as: str) -> _Identity:
    user = account(run_as)
    if user is None or user.pw_uid == os.geteuid():
        return {}
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}


def _pipe(identity: _Identity) -> tuple[IO[bytes], IO[bytes]]:
    read_end, write_end = os.pipe()
    if identity:
        with suppress(OSError):  # Or the program could not open /dev/stdin or /dev/stdout.
            os.fchown(read_end, identity["user"], -1)
    return os.fdopen(read_end, "rb", buffering=0), os.fdopen(write_end, "wb")


def _write(pipe: IO[bytes], data: bytes) -> None:
    with suppress(BrokenPipeError), pipe:
        pipe.write(data)


@cache
def _signal_reset() -> list[str]:
    """Only GNU's `env` has the option. Python does the same anywhere, but is slower to start."""
    probe = subprocess.run([*GNU_RESET, "/bin/sh", "-c", ":"], capture_output=True, check=False)
    return PYTHON_RESET if probe.returncode else GNU_RESET
