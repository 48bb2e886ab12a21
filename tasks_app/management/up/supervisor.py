"""Runs a few processes as one: they start together, and when one ends or the user asks, all end."""

import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

import psutil
from django.core.management import CommandError

from tasks_app.management.up import changes

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
LOOK_SECONDS = 0.1

# Its input closes only when this process is gone, so the services stop even after a SIGKILL.
GUARD = ["/bin/sh", "-c", 'read -r _; kill "$@" 2>/dev/null', "belfry-guard"]


class Supervisor:
    def __init__(
        self,
        commands: Mapping[str, Sequence[str]],
        env: Mapping[str, str],
        watched: Sequence[Path] = (),
        say: Callable[[str], None] = print,
    ) -> None:
        """With `watched` folders, a change of code there starts all again, even after one has ended."""
        self._commands = commands
        self._env = env
        self._watched = watched
        self._say = say
        self._services: dict[str, subprocess.Popen[bytes]] = {}
        self._events: SimpleQueue[int | Path | OSError] = SimpleQueue()  # Signals, and what is watched.
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        for number in (*STOP_SIGNALS, signal.SIGCHLD):
            # An ignored signal stays so: that is how `nohup` works.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, frame: self._events.put(number))
        self._start()
        if self._watched:
            self._exit.enter_context(changes.watching(self._watched, self._events.put))
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exit:
            self._stop()

    def wait_until(self, condition: Callable[[], bool]) -> bool:
        """Return True once the condition holds, or False if the user asks to stop before that."""
        while not condition():
            if self._asked_to_stop():
                return False
        return True

    def wait_for_stop(self) -> None:
        self.wait_until(lambda: False)

    def _next_event(self) -> int | Path | OSError | None:
        """A signal that reaches another thread is handled only when this one wakes, so it wakes often."""
        with suppress(Empty):
            return self._events.get(timeout=LOOK_SECONDS)
        return None

    def _asked_to_stop(self) -> bool:
        event = self._next_event()
        if isinstance(event, OSError):
            raise CommandError(f"Cannot watch for changes: {event}. Name fewer folders after --reload.")
        if isinstance(event, Path):
            self._say(f"{event} has changed. Starting again once running tasks have finished.")
            if self._stop():
                return True
            self._start()
            return False
        return event in STOP_SIGNALS or self._follow_ending()

    def _follow_ending(self) -> bool:
        """If a service has ended, end the others. Return whether the user has asked to stop meanwhile."""
        for name, service in self._services.items():
            if service.poll() is not None:
                ending = f"The {name} ended with status {service.returncode}"
                if not self._watched:
                    raise CommandError(f"{ending}, so Belfry stopped.")
                self._say(f"{ending}. Waiting for a change of code.")
                return self._stop(keep_changes=True)
        return False

    def _start(self) -> None:
        # In sessions of their own, neither the services nor their tasks get the terminal's Ctrl-C.
        for name, command in self._commands.items():
            self._services[name] = subprocess.Popen(
                command, env=self._env, stdin=subprocess.DEVNULL, start_new_session=True
            )
        pids = [str(service.pid) for service in self._services.values()]
        self._guard = subprocess.Popen([*GUARD, *pids], stdin=subprocess.PIPE, start_new_session=True)

    def _stop(self, *, keep_changes: bool = False) -> bool:
        """Let the services finish their work, unless the user asks to stop. Return whether they did ask."""
        if not self._services:
            return False
        for service in self._services.values():
            service.terminate()
        self._guard.kill()
        self._guard.communicate()
        has_asked, changed = False, None
        while any(service.poll() is None for service in self._services.values()):
            if (event := self._next_event()) in STOP_SIGNALS:
                has_asked = True
                self._kill()
            elif isinstance(event, OSError) or (keep_changes and isinstance(event, Path)):
                changed = event
        self._services = {}
        if changed:
            self._events.put(changed)
        return has_asked

    def _kill(self) -> None:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
