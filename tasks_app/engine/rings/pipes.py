"""Rings on SQLite: each listener has a named pipe in a folder beside the database's file."""

import errno
import os
import select
import stat
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from django.db import DEFAULT_DB_ALIAS, connections

PIPE_CAPACITY = 65536
MAX_LINE = select.PIPE_BUF  # Up to this length, writes by several processes are never interleaved.


def _database() -> Path:
    return Path(connections[DEFAULT_DB_ALIAS].settings_dict["NAME"])


def folder() -> Path:
    return Path(f"{_database()}-belfry")


def file_mode() -> int:
    """Whoever may use the database may use the folder, as a web server under another account does."""
    return stat.S_IMODE(_database().stat().st_mode) & 0o666


def make_folder() -> Path:
    mode, path = file_mode(), folder()
    with suppress(FileExistsError):
        path.mkdir()
        may_enter = (mode & 0o444) >> 2
        path.chmod(mode | may_enter | path.stat().st_mode & stat.S_ISGID)
    return path


def send(channel: str, lines: list[str]) -> None:
    try:
        listeners = [path for path in folder().iterdir() if path.stem == channel]
    except FileNotFoundError:
        return
    for path in listeners:
        try:
            _write(path, lines)
        except OSError as error:  # If the pipe is full, its listener has enough to wake it.
            if error.errno == errno.ENXIO:  # Its listener was killed.
                path.unlink(missing_ok=True)


def _write(path: Path, lines: list[str]) -> None:
    pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        for line in lines:
            os.write(pipe, line.encode())
    finally:
        os.close(pipe)


class Pipe:
    """A named pipe that listens on one channel."""

    def __init__(self, channel: str) -> None:
        self._path = folder() / f"{channel}.{uuid4().hex}"
        self._descriptor: int | None = None

    def open(self) -> bool:
        """Begin to listen, and return whether rings can arrive here at all."""
        if not _database().is_file():  # It is in memory.
            return False
        make_folder()
        # A sender removes a pipe that nobody has open, so this one gets its name only once it is open.
        draft = self._path.with_name(f".{self._path.name}")
        os.mkfifo(draft)
        draft.chmod(file_mode())
        # If it were open only for reading, it would be readable for ever once a sender had closed it.
        self._descriptor = os.open(draft, os.O_RDWR | os.O_NONBLOCK)
        draft.rename(self._path)
        return True

    def fileno(self) -> int:
        assert self._descriptor is not None
        return self._descriptor

    def read(self) -> list[str]:
        try:
            return os.read(self.fileno(), PIPE_CAPACITY).decode(errors="replace").split()
        except BlockingIOError:
            return []

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            self._path.unlink(missing_ok=True)
