"""Finding and ending all the processes that a command has started.

Its process group is not enough: `timeout` and shells with job control make groups of their own, `setsid`
makes a session, and a daemon leaves its parent too.

The watchdog runs this file as a program when the worker has died, so it imports nothing of Belfry's.
"""

import os
import signal
import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import psutil

# Each command has its own value of this in its environment, which even a daemon inherits.
MARKER = "BELFRY_PROCESS_TREE"
# A process of another user, as under `sudo`, cannot be stopped and may go on forking.
MOST_SEARCHES = 20


class ProcessTree:
    """The processes in the leader's session, those with the marker, and the descendants of both."""

    def __init__(self, leader: int, marker: str) -> None:
        self._leader, self._marker = leader, marker
        # One that was found by its parent alone must not be forgotten when that parent ends.
        self._known: set[psutil.Process] = set()

    def terminate(self) -> None:
        """Send SIGTERM to each process once, since a second one would interrupt its cleaning up."""
        self._search()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader, signal.SIGTERM)
        for process in self._known:
            with suppress(psutil.Error, OSError):
                if os.getpgid(process.pid) != self._leader:
                    process.terminate()

    def has_ended(self) -> bool:
        return not any(map(_is_alive, self._known))

    def kill(self) -> None:
        """Stop them all first. Otherwise one could fork after the search, and its child would be missed."""
        _send(self._known, signal.SIGSTOP)
        for _ in range(MOST_SEARCHES):
            if not (new := self._search()):
                break
            _send(new, signal.SIGSTOP)
        _send(self._known, signal.SIGKILL)

    def _search(self) -> set[psutil.Process]:
        """Return those that were not known yet."""
        children, unvisited = defaultdict(list), []
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                children[process.ppid()].append(process)
                if self._belongs(process):
                    unvisited.append(process)
        found = set()
        while unvisited:
            found.add(process := unvisited.pop())
            unvisited += children.pop(process.pid, [])
        new = found - self._known
        self._known |= new
        return new

    def _belongs(self, process: psutil.Process) -> bool:
        return (
            process in self._known
            or os.getsid(process.pid) == self._leader
            or process.environ().get(MARKER) == self._marker
        )


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _send(processes: Iterable[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


if __name__ == "__main__":
    ProcessTree(leader=int(sys.argv[2]), marker=sys.argv[1]).kill()
