"""The broker's files. Every change is one rename, so nothing is locked and nothing is seen half done.

shared/             lasting queues and their bindings
inboxes/<id>/       one connection's auto-delete queues and their bindings, with
    bell            a named pipe that wakes the connection, and is open for as long as it lives
    taken/<queue>/  messages that it has yet to acknowledge
drafts/             files that are still being written
"""

import errno
import hashlib
import json
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

Binding = tuple[str, str, str]  # Routing key, pattern and queue, as kombu orders them.


def list_folder(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except FileNotFoundError:
        return []


def make_folder(folder: Path) -> None:
    """Unlike `mkdir(parents=True)`, keep the parents private too."""
    if not folder.exists():
        make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)


def _file_name(name: str) -> str:
    # The suffix disarms "." and "..".
    return quote(name, safe="@") + ".d"


class Shelf:
    """A folder of queues and bindings."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def queue(self, name: str) -> Path:
        return self.path / "queues" / _file_name(name)

    def exchange(self, name: str) -> Path:
        return self.path / "exchanges" / _file_name(name)

    def binding(self, exchange: str, binding: Binding) -> Path:
        return self.exchange(exchange) / hashlib.sha256(repr(binding).encode()).hexdigest()


class Inbox(Shelf):
    """The shelf of one connection, as any process sees it."""

    def taken(self, queue: str) -> Path:
        return self.path / "taken" / _file_name(queue)

    def ring(self, sound: bytes = b"!") -> bool:
        """Wake the owner, and return whether there still is one."""
        try:
            bell = os.open(self.path / "bell", os.O_WRONLY | os.O_NONBLOCK)
        except OSError as error:
            if error.errno in (errno.ENXIO, errno.ENOENT):
                return False
            raise
        with suppress(BlockingIOError, BrokenPipeError):  # It has been woken already, or has just left.
            os.write(bell, sound)
        os.close(bell)
        return True

    def is_owned(self) -> bool:
        return self.ring(sound=b"")


class Store:
    def __init__(self, path: Path) -> None:
        self.shared = Shelf(path / "shared")
        self._inboxes = path / "inboxes"
        self._drafts = path / "drafts"
        for folder in (self._inboxes, self._drafts):
            make_folder(folder)

    def open_inbox(self) -> tuple[Inbox, int]:
        """Return a new inbox and the descriptor of its bell. The inbox lasts until that is closed."""
        draft = self._drafts / uuid4().hex
        draft.mkdir(mode=0o700)
        os.mkfifo(draft / "bell", 0o600)
        bell = os.open(draft / "bell", os.O_RDWR | os.O_NONBLOCK)
        return Inbox(draft.rename(self._inboxes / draft.name)), bell

    def sweep(self) -> list[Inbox]:
        """Discard the inboxes whose owners have gone, and return the others."""
        owned = []
        for inbox in map(Inbox, list_folder(self._inboxes)):
            if inbox.is_owned():
                owned.append(inbox)
            else:
                self.discard(inbox)
        return owned

    def discard(self, inbox: Inbox) -> None:
        taken = [message for queue in list_folder(inbox.path / "taken") for message in list_folder(queue)]
        self.put_back(taken)
        shutil.rmtree(inbox.path, ignore_errors=True)

    def put_back(self, taken: list[Path]) -> None:
        for message in taken:
            with suppress(FileNotFoundError):  # Another process was first, or the queue is gone.
                message.rename(self.shared.path / "queues" / message.parent.name / message.name)
        if taken:
            for inbox in list_folder(self._inboxes):
                Inbox(inbox).ring()

    def put(self, queue: str, message: str) -> None:
        """Add a message to a queue. As in AMQP, it is dropped if there is no such queue."""
        name = f"{time.time_ns():020}-{uuid4().hex}"
        inboxes = self.sweep()
        owners = [inbox for inbox in inboxes if inbox.queue(queue).exists()]
        shelves: Sequence[Shelf] = owners
        for shelf in shelves or [self.shared]:
            self._write(shelf.queue(queue) / name, message)
        for inbox in owners or inboxes:
            inbox.ring()

    def bind(self, shelf: Shelf, exchange: str, binding: Binding) -> None:
        make_folder(shelf.exchange(exchange))
        self._write(shelf.binding(exchange, binding), json.dumps(binding))

    def bindings(self, exchange: str) -> set[Binding]:
        found = set()
        for shelf in (self.shared, *self.sweep()):
            for file in list_folder(shelf.exchange(exchange)):
                with suppress(FileNotFoundError):
                    found.add(tuple(json.loads(file.read_bytes())))
        return found

    def _write(self, target: Path, content: str) -> None:
        draft = self._drafts / uuid4().hex
        draft.touch(mode=0o600, exist_ok=False)
        try:
            draft.write_text(content, encoding="utf-8")
            with suppress(FileNotFoundError):
                draft.rename(target)
        finally:
            draft.unlink(missing_ok=True)
