"""Runs a few processes as one: they start together, and when one ends or the user asks, all end."""

import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Self

import psutil
from django.core.management import CommandError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

# Its input closes only when this process is gone, so the services stop even after a SIGKILL.
GUARD = ["/bin/sh", "-c", 'read -r _; kill "$@" 2>/dev/null', "belfry-guard"]


class Supervisor:
    def __init__(self, commands: Mapping[str, Sequence[str]], env: Mapping[str, str]) -> None:
        self._commands = commands
        self._env = env
        self._services: dict[str, subprocess.Popen[bytes]] = {}
        self._signals: SimpleQueue[int] = SimpleQueue()

    def __enter__(self) -> Self:
        for number in (*STOP_SIGNALS, signal.SIGCHLD):
            # An ignored signal stays so: that is how `nohup` works.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, frame: self._signals.put(number))
        # In sessions of their own, neither the services nor their tasks get the terminal's Ctrl-C.
        for name, command in self._commands.items():
            self._services[name] = subprocess.Popen(
                command, env=self._env, stdin=subprocess.DEVNULL, start_new_session=True
            )
        pids = [str(service.pid) for service in self._services.values()]
        self._guard = subprocess.Popen([*GUARD, *pids], stdin=subprocess.PIPE, start_new_session=True)
        return self

    def __exit__(self, *exception: object) -> None:
        """Let the services finish their work, unless the user asks again."""
        for service in self._services.values():
            service.terminate()
        self._guard.kill()
        self._guard.communicate()
        while any(service.poll() is None for service in self._services.values()):
            if self._signals.get() in STOP_SIGNALS:
                self._kill()

    def wait_until(self, condition: Callable[[], bool]) -> bool:
        """Return True once the condition holds, or False if the user asks to stop before that."""
        while not condition():
            if self._asked_to_stop(timeout=0.1):
                return False
        return True

    def wait_for_stop(self) -> None:
        while not self._asked_to_stop(timeout=None):
            pass

    def _asked_to_stop(self, timeout: float | None) -> bool:
        with suppress(Empty):
            if self._signals.get(timeout=timeout) in STOP_SIGNALS:
                return True
        for name, service in self._services.items():
            if service.poll() is not None:
                raise CommandError(f"The {name} ended with status {service.returncode}, so Belfry stopped.")
        return False

    def _kill(self) -> None:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
