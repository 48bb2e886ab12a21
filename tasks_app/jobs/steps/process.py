"""Running a program for a task, in a process group that cannot outlive a task that is cut short."""

import os
import pwd
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

from tasks_app import conf
from tasks_app.engine import db
from tasks_app.engine.claimed import ClaimedTask, current_task
from tasks_app.jobs.steps.base import StepFailed

PUBLISH_SECONDS = 1.0

# The watchdog reads the group's id from a pipe, and kills the group if the pipe then closes without a
# further line. The kernel closes it however the worker dies.
WATCHDOG = ["/bin/sh", "-c", 'read -r group && { read -r release || kill -s KILL -- "-$group"; }']
# The program reports its own id, so there is no moment at which it runs unwatched.
LAUNCHER = ["/bin/sh", "-c", 'echo $$ >&2 && exec "$@" 2>&1', "sh"]


class Output:
    """The beginning and the end of a stream, read on a thread so that the writer never waits."""

    def __init__(self, descriptor: int) -> None:
        self._edge = conf.OUTPUT_EDGE_BYTES.value
        self._kept = bytearray()
        self._lock = threading.Lock()
        self.size = 0
        # Not the thread's `join`: once that is interrupted, Python takes the thread for finished.
        self.ended = threading.Event()
        threading.Thread(target=self._read, args=[descriptor], daemon=True).start()

    def _read(self, descriptor: int) -> None:
        with os.fdopen(descriptor, "rb", buffering=0) as stream:
            while chunk := stream.read(65536):
                with self._lock:
                    self.size += len(chunk)
                    self._kept += chunk
                    del self._kept[self._edge : -self._edge]
        self.ended.set()

    def text(self) -> str:
        with self._lock:
            kept, left_out = self._kept.copy(), self.size - len(self._kept)
        if left_out:
            kept[self._edge : self._edge] = f"\n[… {left_out:,} bytes left out …]\n".encode()
        return kept.decode(errors="replace")


def account(run_as: str) -> pwd.struct_passwd | None:
    """Return the user that a program will run as. A container's own user may have no entry."""
    if not run_as:
        with suppress(KeyError):
            return pwd.getpwuid(os.geteuid())
        return None
    try:
        return pwd.getpwnam(run_as)
    except KeyError:
        raise StepFailed(f"There is no user {run_as!r} on this worker's host.") from None


def run(
    arguments: Sequence[str], *, env: Mapping[str, str], cwd: str = "", stdin: str = "", run_as: str = ""
) -> None:
    """Put the program's output and exit code on the running task's record. Raise unless the code is 0."""
    task, identity = current_task(), _identity(run_as)
    with _watchdog() as lifeline:
        read_end, write_end = os.pipe()
        output = Output(read_end)
        with os.fdopen(write_end, "wb") as pipe, tempfile.TemporaryFile() as source:
            source.write(stdin.encode())
            source.seek(0)
            if identity:
                for stream in (source, pipe):  # Or the program could not open /dev/stdin or /dev/stdout.
                    with suppress(OSError):
                        os.fchown(stream.fileno(), identity["user"], -1)
            try:
                process = subprocess.Popen(
                    [*LAUNCHER, *arguments],
                    stdin=source,
                    stdout=pipe,
                    stderr=lifeline,
                    env=env,
                    cwd=cwd or None,
                    start_new_session=True,
                    **identity,
                )
            except OSError as error:
                place = f" in {cwd!r}" if cwd else ""
                user = f" as {run_as!r}" if identity else ""
                raise StepFailed(f"The command cannot start{place}{user}: {error.strerror}.") from None
        code = _follow(process, output, task)
    task.exit_code = code if code >= 0 else 128 - code
    if code > 0:
        raise StepFailed(f"The command exited with code {code}.")
    if code < 0:
        raise StepFailed(f"The command was ended by signal {-code} ({signal.strsignal(-code)}).")


def _identity(run_as: str) -> dict[str, Any]:
    user = account(run_as)
    if user is None or user.pw_uid == os.geteuid():
        return {}
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    return {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": groups}


@contextmanager
def _watchdog() -> Iterator[IO[bytes]]:
    # In a session of its own, it survives a signal to the worker's whole group.
    with subprocess.Popen(
        WATCHDOG, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=0, env={}, start_new_session=True
    ) as watchdog:
        assert watchdog.stdin
        yield watchdog.stdin
        # As under cron, what a finished command has left in the background goes on.
        with suppress(BrokenPipeError):
            watchdog.stdin.write(b"release\n")


def _follow(process: subprocess.Popen[bytes], output: Output, task: ClaimedTask) -> int:
    try:
        published = 0
        while not _ends_soon(process, output):
            if output.size > published:
                published = output.size
                _publish(task, output.text())
    except BaseException:
        _stop(process, output)
        raise
    finally:
        output.ended.wait(PUBLISH_SECONDS)  # Not for ever: a background process may hold the pipe.
        task.output = output.text()
    return process.returncode


def _ends_soon(process: subprocess.Popen[bytes], output: Output) -> bool:
    if not output.ended.is_set():
        output.ended.wait(PUBLISH_SECONDS)
    else:
        with suppress(subprocess.TimeoutExpired):
            process.wait(PUBLISH_SECONDS)
    return process.poll() is not None


def _publish(task: ClaimedTask, text: str) -> None:
    try:
        task.publish_output(text)
    except db.OUTAGES:
        db.disconnect()  # The command does not need the database, so it goes on.


def _stop(process: subprocess.Popen[bytes], output: Output) -> None:
    """Give the group time to clean up, but less than the task has before its own process is killed."""
    patience = conf.STOP_GRACE.value / 4
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGTERM)
        output.ended.wait(patience)
        with suppress(subprocess.TimeoutExpired):
            process.wait(patience)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
