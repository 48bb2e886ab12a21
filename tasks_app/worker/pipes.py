"""Pipes by which the processes and threads of a worker wake one another."""

import os
import select
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from billiard.reduction import DupFd

CAPACITY = 65536

# Linux's flag. `select` lacks it in a Python that was built with old headers, as conda-forge's is.
EPOLLEXCLUSIVE = 1 << 28


class Pipe:
    """Nobody ever waits to write or to read. A spawned process can get it among its arguments."""

    def __init__(self, *handles: Any) -> None:
        ends: Sequence[int] = [handle.detach() for handle in handles] or os.pipe()
        self._reading, self._writing = ends
        os.set_blocking(self._reading, False)
        os.set_blocking(self._writing, False)

    def __reduce__(self) -> tuple[type["Pipe"], tuple[Any, ...]]:
        return type(self), (DupFd(self._reading), DupFd(self._writing))

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self._reading)
        close(self._writing)

    def fileno(self) -> int:
        return self._reading

    def write(self, data: bytes = b".") -> None:
        with suppress(BlockingIOError):  # A full pipe has enough in it to wake its reader.
            os.write(self._writing, data)

    def read(self) -> bytes:
        """Return all that is in it."""
        try:
            return os.read(self._reading, CAPACITY)
        except BlockingIOError:
            return b""


def is_readable(descriptor: int, within: float = 0) -> bool:
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(1000 * within))


class Sleeper:
    """Waits for descriptors. On Linux, a write to `shared` wakes only one of the processes that wait."""

    def __init__(self, shared: int) -> None:
        self._shared = shared
        self._epolls: dict[tuple[int, ...], Any] = {}

    def sleep(self, descriptors: tuple[int, ...], seconds: float) -> list[int]:
        """Return those that are readable."""
        if not hasattr(select, "epoll"):  # As on macOS, and under gevent.
            poll = select.poll()
            for descriptor in descriptors:
                poll.register(descriptor, select.POLLIN)
            return [descriptor for descriptor, _ in poll.poll(1000 * seconds)]
        if descriptors not in self._epolls:
            self._epolls[descriptors] = epoll = select.epoll()
            for descriptor in descriptors:
                epoll.register(descriptor, select.EPOLLIN | EPOLLEXCLUSIVE * (descriptor == self._shared))
        return [descriptor for descriptor, _ in self._epolls[descriptors].poll(seconds, len(descriptors))]
