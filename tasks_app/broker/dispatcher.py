"""Taking messages from the queues that one connection consumes, and handing them to their consumers."""

import logging
import os
import select
import time
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from tasks_app.broker import store, watcher
from tasks_app.broker.access import Unavailable
from tasks_app.broker.leases import Leases
from tasks_app.broker.store import Binding

# A flood of messages must leave the worker's event loop time for its pool and its timers.
MOST_AT_ONCE = 100

Message = dict[str, Any]

logger = logging.getLogger("belfry")


@dataclass
class TemporaryQueue:
    """A queue that was declared with `auto_delete`. It lasts only while it is consumed."""

    stored_name: str
    bindings: list[Binding] = field(default_factory=list)


class Consumer(NamedTuple):
    queue: str
    take: Callable[[int], list[Message]]  # Takes at most so many messages from the queue.
    capacity: Callable[[], int | None]  # How many more messages it accepts now, or None for any number.


class Dispatcher:
    """The watcher's thread finds out which queues have messages, and the consumers' thread takes them."""

    def __init__(self, deliver: Callable[[Message, str], object]) -> None:
        self.temporary: dict[str, TemporaryQueue] = {}
        self.leases: set[Leases] = set()  # Those of each open channel.
        self.pid = os.getpid()  # Of the process that has opened the connection.
        self._deliver = deliver
        self._consumers: dict[str, Consumer] = {}  # By the names under which their queues are stored.
        self._ready: dict[str, None] = {}  # The queues that may have messages, in the order of their turns.
        self._arrived: deque[tuple[str, Message]] = deque()  # Taken, but not yet handed to their consumers.
        self._is_watched = self._has_lost_messages = False

    @property
    def is_inherited(self) -> bool:
        """A forked child closes its copy of a connection, which must leave the parent's queues alone."""
        return self.pid != os.getpid()

    def stored_name(self, queue: str) -> str:
        return self.temporary[queue].stored_name if queue in self.temporary else queue

    def add_consumer(self, consumer: Consumer) -> None:
        self._consumers[stored_name := self.stored_name(consumer.queue)] = consumer
        self.note_messages_in([stored_name])
        self.update_watcher()

    def remove_consumer(self, queue: str) -> list[int]:
        """Return the ids of the messages that were taken for the consumer but not yet handed to it."""
        self._consumers.pop(self.stored_name(queue), None)
        unseen = [
            int(message["properties"]["delivery_tag"]) for name, message in self._arrived if name == queue
        ]
        self._arrived = deque(each for each in self._arrived if each[0] != queue)
        return unseen

    def update_watcher(self) -> None:
        """Have the watcher serve this connection for as long as anything is consumed or leased."""
        is_needed = bool(self._consumers) or not all(each.is_empty for each in [*self.leases])
        if is_needed != self._is_watched:
            self._is_watched = is_needed
            (watcher.watch if is_needed else watcher.forget)(self)

    # On the watcher's thread. These work on copies, since the consumers' thread may change the originals.

    def queues_to_poll(self) -> Collection[str]:
        return [*self._consumers]

    def note_messages_in(self, queues: Collection[str]) -> None:
        if consumed := [queue for queue in queues if queue in self._consumers]:
            self._ready.update(dict.fromkeys(consumed))
            self.alarm.set()

    def renew_leases(self) -> None:
        for leases in [*self.leases]:
            if not leases.renew():
                self._has_lost_messages = True
                self.alarm.set()
        for temporary in [*self.temporary.values()]:
            for binding in temporary.bindings if temporary.stored_name in self._consumers else ():
                store.bind(binding, is_temporary=True)

    # On the consumers' thread

    @cached_property
    def alarm(self) -> watcher.Alarm:
        return watcher.Alarm()

    def note_free_capacity(self) -> None:
        """Come back to the queues that were passed over because their consumers were full."""
        if self._ready:
            self.alarm.set()

    def deliver_ready(self) -> None:
        """Deliver what is there, without waiting. The event loop calls this when the alarm is set."""
        self.alarm.clear()
        for _ in range(MOST_AT_ONCE):
            if not self._deliver_one():
                return
        self.alarm.set()

    def deliver_next(self, timeout: float | None) -> None:
        """Wait for one message and deliver it. Raise TimeoutError if none comes in time."""
        deadline = None if timeout is None else time.monotonic() + timeout
        poll = select.poll()
        poll.register(self.alarm.fileno(), select.POLLIN)
        while not self._deliver_one():
            if not poll.poll(None if deadline is None else 1000 * max(deadline - time.monotonic(), 0)):
                raise TimeoutError
            self.alarm.clear()

    def _deliver_one(self) -> bool:
        if self._has_lost_messages:
            # Worker A takes a message, which waits in its memory for its ETA or for a free process. A is then
            # cut off from the database for longer than a lease, and worker B takes the same message. Both
            # would run it. Celery drops the messages that it holds only when it loses its connection.
            self._has_lost_messages = False
            raise Unavailable("The leases of some messages ran out, and other consumers have taken them.")
        for stored_name in [*self._ready]:
            if self._arrived:
                break
            self._take_from(stored_name)
        if not self._arrived:
            return False
        queue, message = self._arrived.popleft()
        self._deliver(message, queue)
        return True

    def _take_from(self, stored_name: str) -> None:
        consumer = self._consumers.get(stored_name)
        capacity = consumer.capacity() if consumer else None
        if capacity == 0:
            return
        # This must precede the query. Suppose that the query finds nothing, a message comes, and the watcher
        # marks the queue as ready. If we removed the mark after that, the message would wait for a poll.
        del self._ready[stored_name]
        if consumer is None:
            return
        limit = min(capacity or MOST_AT_ONCE, MOST_AT_ONCE)
        try:
            messages = consumer.take(limit)
        except Unavailable as error:  # The watcher will find the messages when the database is back.
            logger.debug("Cannot take messages: %s", error)
            return
        self._arrived.extend((consumer.queue, message) for message in messages)
        if len(messages) == limit:
            self._ready[stored_name] = None
