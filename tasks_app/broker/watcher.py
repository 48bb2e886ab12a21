"""The one thread of a process that waits for messages, and keeps its consumers' leases.

Celery's own loop cannot keep them: it stands still while a solo pool runs a task, and during a warm shutdown.
"""

import logging
import os
import threading
import time
from collections.abc import Collection
from contextlib import closing, suppress
from typing import Protocol

from tasks_app.broker import access, store
from tasks_app.engine import rings

POLL_SECONDS = 2.0  # For messages whose ring was lost, or whose lease has run out.
DEAF_POLL_SECONDS = 0.1  # Where no ring arrives.
RETRY_SECONDS = 0.5
RENEWALS_PER_LEASE = 3

logger = logging.getLogger("belfry")


class Watched(Protocol):
    """A connection with consumers. These are called on the watcher's thread."""

    def queues_to_poll(self) -> Collection[str]: ...

    def note_messages_in(self, queues: Collection[str]) -> None: ...

    def renew_leases(self) -> None: ...


class Alarm:
    """Wakes a thread that waits on file descriptors."""

    def __init__(self) -> None:
        # As files, they are closed when nobody is left to use them, and not while another thread still may.
        self._reading, self._writing = (
            os.fdopen(end, mode, 0) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True)
        )
        for end in (self._reading, self._writing):
            os.set_blocking(end.fileno(), False)

    def __del__(self) -> None:
        self._reading.close()
        self._writing.close()

    def fileno(self) -> int:
        return self._reading.fileno()

    def set(self) -> None:
        self._writing.write(b"!")

    def clear(self) -> None:
        self._reading.read()


class _Watcher:
    """It runs for as long as there is something to watch, and then closes its connections."""

    def __init__(self) -> None:
        self.watched: set[Watched] = set()
        self.alarm = Alarm()
        self.thread = threading.Thread(target=self._run, name="belfry-broker", daemon=True)
        self._next_poll = 0.0
        self._next_renewal = time.monotonic() + store.lease_seconds() / RENEWALS_PER_LEASE

    def _run(self) -> None:
        with closing(rings.Listener(store.CHANNEL)) as listener:
            while watched := [*self.watched]:
                could_hear = listener.hears
                listener.open()
                if listener.hears != could_hear:  # Rings may have been missed.
                    self._next_poll = 0
                try:
                    self._do_what_is_due(watched, POLL_SECONDS if listener.hears else DEAF_POLL_SECONDS)
                    pause = min(self._next_poll, self._next_renewal) - time.monotonic()
                except Exception as error:
                    level = logging.DEBUG if isinstance(error, access.Unavailable) else logging.ERROR
                    logger.log(level, "Cannot look for messages: %s", error)
                    pause = RETRY_SECONDS
                rung = listener.wait(pause, self.alarm.fileno())
                self.alarm.clear()
                for each in [*self.watched]:
                    each.note_messages_in(rung)
        access.release_connection(self)

    def _do_what_is_due(self, watched: list[Watched], poll_seconds: float) -> None:
        # Leases come first, or after an outage a consumer would find its own messages free.
        if time.monotonic() >= self._next_renewal:
            for each in watched:
                each.renew_leases()
            self._next_renewal = time.monotonic() + store.lease_seconds() / RENEWALS_PER_LEASE
            store.sweep()
        if time.monotonic() >= self._next_poll:
            if queues := {queue for each in watched for queue in each.queues_to_poll()}:
                found = store.with_messages(queues)
                for each in watched:
                    each.note_messages_in(found)
            self._next_poll = time.monotonic() + poll_seconds


_lock = threading.Lock()
_watcher: _Watcher | None = None
_inherited: list[_Watcher | None] = []  # A child must neither use nor close its parent's connection.


def watch(connection: Watched) -> None:
    global _watcher
    with _lock:
        is_new, _watcher = _watcher is None, _watcher or _Watcher()
        _watcher.watched.add(connection)
        if is_new:
            access.keep_connection(_watcher)
            _watcher.thread.start()


def forget(connection: Watched) -> None:
    global _watcher
    with _lock:
        if _watcher is None:
            return
        _watcher.watched.discard(connection)
        if _watcher.watched:
            return
        ending, _watcher = _watcher, None
    ending.alarm.set()
    # A process that has only asked the workers something may fork next, and must have no thread by then.
    with suppress(RuntimeError):  # The garbage collector may close a connection on that very thread.
        ending.thread.join(RETRY_SECONDS)


def _start_afresh() -> None:
    global _lock, _watcher
    _inherited.append(_watcher)
    _lock, _watcher = threading.Lock(), None


os.register_at_fork(after_in_child=_start_afresh)
