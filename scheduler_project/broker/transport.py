"""Kombu's channel and transport on top of the store."""

import logging
import os
import selectors
import shutil
import time
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.transport import virtual
from kombu.utils.json import dumps, loads
from kombu.utils.scheduling import FairCycle

from scheduler_project.broker.store import Inbox, Shelf, Store, list_folder, make_folder

logger = logging.getLogger(__name__)

# A flood of messages must leave the worker's event loop time for its pool and its timers.
DELIVERIES_PER_TURN = 100

Message = dict[str, Any]


class Channel(virtual.Channel):
    connection: "Transport"
    supports_fanout = True
    do_restore = False  # Unacknowledged messages are still on disk, and go back from there.

    def __init__(self, connection: "Transport", **kwargs: Any) -> None:
        super().__init__(connection, **kwargs)
        self._store = connection.store
        self._backlog: defaultdict[str, deque[Path]] = defaultdict(deque)
        self._acknowledging: set[str] = set()
        self.unacknowledged: dict[str, Path] = {}

    # Queues and bindings

    def _shelf(self, queue: str) -> Shelf:
        return self.connection.inbox if queue in self.connection.own_queues else self._store.shared

    def _new_queue(self, queue: str, auto_delete: bool = False, **kwargs: Any) -> None:
        if auto_delete:
            self.connection.own_queues.add(queue)
        make_folder(self._shelf(queue).queue(queue))

    def _has_queue(self, queue: str, **kwargs: Any) -> bool:
        return self._shelf(queue).queue(queue).exists()

    def _messages(self, queue: str) -> list[Path]:
        return list_folder(self._shelf(queue).queue(queue))

    def _size(self, queue: str) -> int:
        return len(self._messages(queue))

    def _purge(self, queue: str) -> int:
        messages = self._messages(queue)
        for message in messages:
            message.unlink(missing_ok=True)
        return len(messages)

    def _queue_bind(self, exchange: str, routing_key: str, pattern: str, queue: str) -> None:
        self._store.bind(self._shelf(queue), exchange, (routing_key, pattern, queue))

    def _delete(self, queue: str, exchange: str, routing_key: str, pattern: str, *_: Any, **__: Any) -> None:
        shelf = self._shelf(queue)
        shelf.binding(exchange, (routing_key, pattern, queue)).unlink(missing_ok=True)
        shutil.rmtree(shelf.queue(queue), ignore_errors=True)

    def get_table(self, exchange: str) -> list[tuple[str, str, str]]:
        return list(self._store.bindings(exchange))

    # Messages

    def _put(self, queue: str, message: Message, **kwargs: Any) -> None:
        self._store.put(queue, dumps(message))

    def _put_fanout(self, exchange: str, message: Message, routing_key: str, **kwargs: Any) -> None:
        for queue in {queue for _, _, queue in self.get_table(exchange)}:
            self._put(queue, message)

    def _get(self, queue: str, timeout: float | None = None) -> Message:
        while True:
            file = self._take(queue)
            try:
                message: Message = loads(file.read_bytes())
            except ValueError:
                logger.warning("Dropped a message of queue %s that a power cut left incomplete.", queue)
                file.unlink()
                continue
            if queue in self._acknowledging:
                self.unacknowledged[message["properties"]["delivery_tag"]] = file
            else:
                file.unlink()
            return message

    def _take(self, queue: str) -> Path:
        """Move the oldest message to this connection's inbox. Of several takers, one rename succeeds."""
        backlog = self._backlog[queue]
        while True:
            if not backlog:
                backlog.extend(sorted(self._messages(queue)))
            if not backlog:
                raise Empty
            taken = self.connection.inbox.taken(queue)
            make_folder(taken)
            oldest = backlog.popleft()
            with suppress(FileNotFoundError):
                return oldest.rename(taken / oldest.name)

    # Consumers. Whatever may let one receive a waiting message rings the connection's own bell.

    def basic_consume(self, queue: str, no_ack: bool, *args: Any, **kwargs: Any) -> str:
        if not no_ack:
            self._acknowledging.add(queue)
        result = super().basic_consume(queue, no_ack, *args, **kwargs)
        self.connection.inbox.ring()
        return result

    def basic_cancel(self, consumer_tag: str) -> None:
        queue = self._tag_to_queue.get(consumer_tag)
        super().basic_cancel(consumer_tag)
        if queue is not None and queue in self.connection.own_queues:
            self.queue_delete(queue)

    def basic_qos(self, *args: Any, **kwargs: Any) -> None:
        super().basic_qos(*args, **kwargs)
        self.connection.inbox.ring()

    def basic_ack(self, delivery_tag: str, multiple: bool = False) -> None:
        super().basic_ack(delivery_tag, multiple)
        self._forget(delivery_tag)

    def basic_reject(self, delivery_tag: str, requeue: bool = False) -> None:
        super().basic_reject(delivery_tag, requeue)
        self._forget(delivery_tag)

    def _forget(self, delivery_tag: str) -> None:
        if file := self.unacknowledged.pop(delivery_tag, None):
            file.unlink(missing_ok=True)
            self.connection.inbox.ring()

    def close(self) -> None:
        super().close()
        self._store.put_back(list(self.unacknowledged.values()))
        self.unacknowledged.clear()


class Transport(virtual.Transport):
    Channel = Channel
    channels: list[Any]
    cycle: FairCycle
    driver_type = driver_name = "filesystem"
    default_port = 0
    implements = virtual.Transport.implements.extend(
        asynchronous=True, exchange_type=frozenset(["direct", "topic", "fanout"])
    )

    def __init__(self, client: Any, **kwargs: Any) -> None:
        super().__init__(client, **kwargs)
        self.store = Store(Path(client.transport_options["folder"]))
        self.own_queues: set[str] = set()
        self._opened: tuple[Inbox, int] | None = None
        self._hub: Any = None

    @property
    def inbox(self) -> Inbox:
        return self._open()[0]

    @property
    def _bell(self) -> int:
        return self._open()[1]

    def _open(self) -> tuple[Inbox, int]:
        # A connection that only publishes never needs an inbox.
        if self._opened is None:
            self.store.sweep()
            self._opened = self.store.open_inbox()
            _with_inbox.add(self)
        return self._opened

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        self._hub = loop
        loop.add_reader(self._bell, self._on_bell)

    def _on_bell(self) -> None:
        self._silence_bell()
        for _ in range(DELIVERIES_PER_TURN):
            if not self._deliver_one():
                return
        self.inbox.ring()

    def drain_events(self, connection: Any, timeout: float | None = None, **kwargs: Any) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        with selectors.DefaultSelector() as selector:
            selector.register(self._bell, selectors.EVENT_READ)
            while not self._deliver_one():
                if not selector.select(None if deadline is None else deadline - time.monotonic()):
                    raise TimeoutError
                self._silence_bell()

    def _deliver_one(self) -> bool:
        try:
            self.cycle.get(self._deliver)
        except Empty:
            return False
        return True

    def _silence_bell(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._bell, 65536)

    def close_connection(self, connection: Any) -> None:
        super().close_connection(connection)
        if self._opened:
            if self._hub:
                self._hub.remove(self._bell)
            self.store.discard(self.inbox)
            self.let_go()

    def let_go(self) -> None:
        """Forget the inbox and all that is in it, leaving its files alone."""
        os.close(self._bell)
        self._opened = self._hub = None
        self.own_queues.clear()
        for channel in self.channels:
            channel.unacknowledged.clear()
        _with_inbox.discard(self)

    def driver_version(self) -> str:
        return "N/A"


_with_inbox: weakref.WeakSet[Transport] = weakref.WeakSet()


def _leave_inboxes_to_parent() -> None:
    """A forked child must neither keep its parent's queues alive nor delete them when it closes."""
    for transport in list(_with_inbox):
        transport.let_go()


os.register_at_fork(after_in_child=_leave_inboxes_to_parent)
