"""What `up` makes sure of before it starts anything."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from django.core.management import CommandError

from scheduler_project.home import Home
from scheduler_project.up.services import LOOPBACK, Services


@contextmanager
def only_instance(home: Home, url: str | None) -> Iterator[None]:
    """Hold a lock that the system releases however this process ends."""
    with home.file("up.lock").open("r+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(
                f"Belfry is already running {lock.read()}. "
                "Stop it first, or give this one another SCHEDULER_HOME."
            ) from None
        lock.truncate()
        lock.write(f"at {url} (process {os.getpid()})" if url else f"as process {os.getpid()}")
        lock.flush()
        yield


def check_ports(services: Services) -> None:
    if services.port == services.flower_port:
        raise CommandError(f"--port and --flower-port must differ, but both are {services.port}.")
    for option, port in (("--port", services.port), ("--flower-port", services.flower_port)):
        if not 1 <= port <= 65535:
            raise CommandError(f"{option} must be from 1 to 65535, not {port}.")
        try:
            socket.create_server((LOOPBACK, port)).close()
        except OSError as error:
            reason = os.strerror(error.errno or 0).lower()
            raise CommandError(f"Cannot use port {port}: {reason}. Choose another with {option}.") from None
