"""Starting Python in a fork of a process that has imported the libraries, which is most of a start.

Belfry and its settings are loaded anew in each fork, with its own environment, unless it comes `set_up`.
"""

import atexit
import faulthandler
import fcntl
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from tests.support.processes import Process

PROGRAMS = "python", "celery", "belfry"

_bare_server, _set_up_server = forkserver.ForkServer(), forkserver.ForkServer()
_bare_server.set_forkserver_preload([__name__, "tests.support.libraries"])
_set_up_server.set_forkserver_preload([__name__, "tests.support.libraries", "tests.support.set_up"])


def can_run(command, env):
    """Whether it is a Python of this environment, and asks nothing of the interpreter's own start."""
    program = Path(command[0])
    is_ours = program.parent == Path(sys.executable).parent and program.name.startswith(PROGRAMS)
    return is_ours and "PYTHONIOENCODING" not in env


def run(command, input, env, cwd, timeout):
    """Like `subprocess.run` with captured text."""
    with tempfile.TemporaryDirectory() as folder:
        stdin, stdout, stderr = streams = [Path(folder, name) for name in ("in", "out", "err")]
        stdin.write_text(input)
        fork = _Fork(command, streams, env, cwd)
        try:
            status = fork.wait(timeout)
        finally:
            fork.send_signal(signal.SIGKILL)
        with stdout.open() as output:  # As with a pipe, wait for the descendants that can still write.
            fcntl.flock(output, fcntl.LOCK_EX)
        return subprocess.CompletedProcess(command, status, stdout.read_text(), stderr.read_text())


class ForkedProcess(Process):
    def _launch(self, env, cwd, set_up):
        streams = [os.devnull, self.log_path, self.log_path]
        return _Fork(self.command, streams, env, cwd, _set_up_server if set_up else _bare_server)

    def _is_marked(self, process):
        # To other processes, a fork shows the environment of the server.
        with suppress(OSError):
            if self.log_path.samefile(f"/proc/{process.pid}/fd/2"):
                return True
        return super()._is_marked(process)


class _Fork:
    """As much of `Popen` as `Process` uses."""

    def __init__(self, command, streams, env, cwd, server=_bare_server):
        self._command = command
        self._process = multiprocessing.get_context("forkserver").Process(
            target=_run, args=(command, streams, env, cwd)
        )
        # Multiprocessing provides for one server only.
        with patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process):
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._command, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()


def _run(command, streams, env, cwd):
    os.setsid()
    for number, path in enumerate(streams):
        opened = os.open(path, os.O_RDWR | os.O_CREAT | (os.O_APPEND if number else 0))
        os.dup2(opened, number)
        os.close(opened)
    fcntl.flock(1, fcntl.LOCK_SH)
    sys.stdin = sys.__stdin__ = os.fdopen(0)  # Multiprocessing has put another in its place.
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(line_buffering=True)
    faulthandler.enable(2)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    try:
        _interpret(command[1:] if Path(command[0]).name.startswith("python") else command)
    finally:
        atexit._run_exitfuncs()  # A fork of multiprocessing's ends without them.


def _interpret(arguments):
    match arguments:
        case "-m", module, *rest:
            sys.argv[1:] = rest
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case "-c", code, *rest:
            sys.argv[:] = "-c", *rest
            sys.path.insert(0, str(Path.cwd()))
            exec(code, {"__name__": "__main__"})
        case script, *rest:
            sys.argv[1:] = rest
            sys.path.insert(0, str(Path(script).resolve().parent))
            runpy.run_path(script, run_name="__main__")
