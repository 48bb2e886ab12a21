"""Starting `python -m` in a fork of a process that has imported the libraries, which is most of a start.

Belfry and its settings are loaded anew in each fork, with the fork's own environment.
"""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
from contextlib import suppress

from tests.support.processes import Process

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload([__name__, "tests.support.libraries"])


class ForkedProcess(Process):
    def _launch(self, env, cwd):
        return _Fork(self.command, str(self.log_path), env, cwd)

    def _is_marked(self, process):
        # To other processes, a fork shows the environment of the server.
        with suppress(OSError):
            if self.log_path.samefile(f"/proc/{process.pid}/fd/2"):
                return True
        return super()._is_marked(process)


class _Fork:
    """As much of `Popen` as `Process` uses."""

    def __init__(self, command, log_path, env, cwd):
        self._command = command
        self._process = _server.Process(target=_run_module, args=(command, log_path, env, cwd))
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


def _run_module(command, log_path, env, cwd):
    os.setsid()
    with open(log_path, "ab") as log:  # noqa: PTH123
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [str(cwd), *env.get("PYTHONPATH", "").split(os.pathsep)]
    _python, _dash_m, module, *sys.argv[1:] = command
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # A fork of multiprocessing's ends without them.
