"""Kombu's channel and transport. The methods that begin with an underscore are its interface for these."""

import logging
import os
import select
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from uuid import uuid4

from kombu.transport import virtual
from kombu.utils.json import dumps, loads

from tasks_app.broker import store, watcher
from tasks_app.broker.access import Unavailable
from tasks_app.broker.store import Binding

# A flood of messages must leave the worker's event loop time for its pool and its timers.
MOST_AT_ONCE = 100
MOST_PRIORITY = 255
# How long a command or an event waits for a consumer that does not keep up, and a transient message for any.
TEMPORARY_SECONDS = 300.0
TRANSIENT_SECONDS = 86400.0
TRANSIENT = 1  # AMQP's delivery mode.

Message = dict[str, Any]

logger = logging.getLogger("belfry")


@dataclass
class _TemporaryQueue:
    """One that was declared with `auto_delete`. It lasts only while it is consumed."""

    stored_name: str
    bindings: list[Binding] = field(default_factory=list)


class _Consumer(NamedTuple):
    channel: "Channel"
    queue: str
    acknowledges: bool


class _Lease(NamedTuple):
    queue: str
    deliveries: int  # The message's count with this delivery. A later one means that another has taken it.


class Channel(virtual.Channel):
    connection: "Transport"
    supports_fanout = True
    do_restore = False  # What is not acknowledged is still in its table, and goes back from there.
    max_priority = MOST_PRIORITY

    def __init__(self, connection: "Transport", **kwargs: Any) -> None:
        super().__init__(connection, **kwargs)
        self.leased: dict[int, _Lease] = {}  # By the ids of the messages that it has yet to acknowledge.

    # Queues and bindings

    def _new_queue(self, queue: str, auto_delete: bool = False, **kwargs: Any) -> None:
        if auto_delete:
            self.connection.temporary.setdefault(queue, _TemporaryQueue(queue))

    def _size(self, queue: str) -> int:
        return 0 if queue in self.connection.temporary else store.size(queue)

    def _purge(self, queue: str) -> int:
        return store.purge(self.connection.stored_name(queue))

    def _queue_bind(self, exchange: str, routing_key: str, pattern: str | None, queue: str) -> None:
        temporary = self.connection.temporary.get(queue)
        # Each consumer of a broadcast gets a queue of its own, from when it begins to consume. Otherwise a
        # worker that is killed and started again under its name would obey the commands that it missed.
        is_broadcast = self.typeof(exchange).type == "fanout"
        if temporary and is_broadcast and temporary.stored_name == queue:
            temporary.stored_name = f"{queue}.{uuid4().hex}"
        binding = Binding(exchange, routing_key or "", pattern or "", self.connection.stored_name(queue))
        if temporary:
            temporary.bindings.append(binding)
        if not (temporary and is_broadcast):
            store.bind(binding, is_temporary=bool(temporary))

    def queue_unbind(
        self, queue: str, exchange: Any = None, routing_key: str = "", *args: Any, **kwargs: Any
    ) -> None:
        self.state.binding_delete(queue, exchange, routing_key)
        store.unbind(Binding(exchange, routing_key, "", self.connection.stored_name(queue)))
        if temporary := self.connection.temporary.get(queue):
            temporary.bindings = [each for each in temporary.bindings if each[:2] != (exchange, routing_key)]

    def queue_delete(
        self, queue: str, if_unused: bool = False, if_empty: bool = False, **kwargs: Any
    ) -> None:
        if not (if_empty and self._size(queue)):
            stored_name = self.connection.stored_name(queue)
            self.connection.temporary.pop(queue, None)
            self.state.queue_bindings_delete(queue)
            store.delete_queue(stored_name)

    def after_reply_message_received(self, queue: str) -> None:
        """The queue has gone with its consumer."""

    def get_table(self, exchange: str) -> list[tuple[str, str, str]]:
        return [binding[1:] for binding in store.bindings(exchange)]

    # Sending

    def basic_publish(self, message: Message, exchange: str, routing_key: str, **kwargs: Any) -> None:
        self._inplace_augment_message(message, exchange, routing_key)
        lifetime = TRANSIENT_SECONDS if message["properties"].get("delivery_mode") == TRANSIENT else None
        lifetimes = {routing_key: lifetime}
        if exchange:
            bindings = store.bindings(exchange)
            temporary = {binding.queue for binding, is_temporary in bindings.items() if is_temporary}
            queues = self.typeof(exchange).lookup(
                [each[1:] for each in bindings], exchange, routing_key, None
            )
            lifetimes = {queue: TEMPORARY_SECONDS if queue in temporary else lifetime for queue in queues}
        if lifetimes:
            store.put(lifetimes, dumps(message), self._get_message_priority(message))

    # Receiving

    def take(self, queue: str, limit: int, *, acknowledges: bool) -> list[Message]:
        stored_name, messages = self.connection.stored_name(queue), []
        for taken in store.take(stored_name, limit, on_lease=acknowledges):
            is_held_already = taken.id in self.leased  # Its lease ran out, as while the database was away.
            if acknowledges:
                self.leased[taken.id] = _Lease(stored_name, taken.deliveries)
            if is_held_already:
                self.connection.note_messages_in([stored_name])  # It has taken the place of another.
                continue
            messages.append(message := loads(taken.content))
            message["properties"]["delivery_tag"] = str(taken.id)
            message["properties"]["delivery_info"]["redelivered"] = taken.deliveries > 1
        return messages

    def basic_get(self, queue: str, no_ack: bool = False, **kwargs: Any) -> Any:
        for raw in self.take(queue, 1, acknowledges=not no_ack):
            message: Any = self.message_to_python(raw)
            if not no_ack:
                self.qos.append(message, message.delivery_tag)
                self.connection.review()
            return message
        return None

    def basic_consume(self, queue: str, no_ack: bool, callback: Any, consumer_tag: Any, **kwargs: Any) -> Any:
        if temporary := self.connection.temporary.get(queue):
            for binding in temporary.bindings:
                store.bind(binding, is_temporary=True)
        super().basic_consume(queue, no_ack, callback, consumer_tag, **kwargs)
        self.connection.add_consumer(_Consumer(self, queue, acknowledges=not no_ack))

    def basic_cancel(self, consumer_tag: str) -> None:
        queue = self._tag_to_queue.get(consumer_tag)
        super().basic_cancel(consumer_tag)
        if queue is None or self.connection is None or self.connection.is_inherited:
            return
        self._give_back(self.connection.remove_consumer(queue))
        if queue in self.connection.temporary:
            with suppress(Unavailable):  # It expires.
                self.queue_delete(queue)
        self.connection.review()

    def basic_qos(self, *args: Any, **kwargs: Any) -> None:
        super().basic_qos(*args, **kwargs)
        self.connection.look_again()

    def basic_ack(self, delivery_tag: str, multiple: bool = False) -> None:
        self._settle(delivery_tag, requeue=False)

    def basic_reject(self, delivery_tag: str, requeue: bool = False) -> None:
        self._settle(delivery_tag, requeue=requeue)

    def basic_recover(self, requeue: bool = False) -> None:
        for message_id in [*self.leased]:
            self._settle(str(message_id), requeue=True)

    def _settle(self, delivery_tag: str, *, requeue: bool) -> None:
        if (message_id := int(delivery_tag)) not in self.leased:
            return
        self.qos.ack(delivery_tag)
        try:
            if requeue:
                self._give_back([message_id])
            else:
                self.leased.pop(message_id, None)
                store.remove(message_id)
        finally:
            self.connection.look_again()  # It has room for another.
            self.connection.review()

    def _give_back(self, ids: Collection[int]) -> None:
        if queues_by_id := {each: lease.queue for each in ids if (lease := self.leased.pop(each, None))}:
            with suppress(Unavailable):  # Their leases run out.
                store.give_back(queues_by_id)

    def renew_leases(self) -> bool:
        """Return False if another consumer has taken any of the messages, which are then forgotten."""
        held = self.leased.copy()
        counts = store.renew(held) if held else {}
        # One that the consumers' thread has settled or taken again meanwhile is not lost.
        lost = [
            each
            for each, lease in held.items()
            if counts.get(each) != lease.deliveries and self.leased.get(each) is lease
        ]
        for each in lost:
            self.leased.pop(each, None)
        return not lost

    def close(self) -> None:
        transport = self.connection
        super().close()
        if transport is not None and not transport.is_inherited:
            self._give_back([*self.leased])
            transport.review()


class Transport(virtual.Transport):
    Channel = Channel
    channels: list[Any]
    driver_type = driver_name = "belfry"
    can_parse_url = True  # It has no host, for which kombu would otherwise make one up and warn.
    connection_errors = (*virtual.Transport.connection_errors, Unavailable)
    implements = virtual.Transport.implements.extend(
        asynchronous=True, exchange_type=frozenset(["direct", "topic", "fanout"])
    )

    def __init__(self, client: Any, **kwargs: Any) -> None:
        super().__init__(client, **kwargs)
        self.temporary: dict[str, _TemporaryQueue] = {}
        self._consumers: dict[str, _Consumer] = {}  # By the names under which their queues are stored.
        self._to_look_at: dict[str, None] = {}  # The queues that may have messages, which take turns.
        self._arrived: deque[tuple[str, Message]] = deque()  # Taken, but not yet handed to their consumers.
        self._hub: Any = None
        self._is_watched = self._has_lost_messages = False
        self._pid = os.getpid()

    def establish_connection(self) -> Any:
        store.check()
        self._pid = os.getpid()
        return super().establish_connection()

    @property
    def is_inherited(self) -> bool:
        """A forked child closes its copy of a connection, which must leave the parent's queues alone."""
        return self._pid != os.getpid()

    def stored_name(self, queue: str) -> str:
        return self.temporary[queue].stored_name if queue in self.temporary else queue

    def add_consumer(self, consumer: _Consumer) -> None:
        self._consumers[stored_name := self.stored_name(consumer.queue)] = consumer
        self.note_messages_in([stored_name])
        self.review()

    def remove_consumer(self, queue: str) -> list[int]:
        """Return the ids of the messages that were taken for it, and that it has not seen."""
        self._consumers.pop(self.stored_name(queue), None)
        unseen = [
            int(message["properties"]["delivery_tag"]) for name, message in self._arrived if name == queue
        ]
        self._arrived = deque(each for each in self._arrived if each[0] != queue)
        return unseen

    def review(self) -> None:
        """The watcher is needed for as long as anything is consumed or leased."""
        is_needed = bool(self._consumers) or any(channel.leased for channel in self.channels)
        if is_needed != self._is_watched:
            self._is_watched = is_needed
            (watcher.watch if is_needed else watcher.forget)(self)

    # For the watcher. It works on copies, since the consumers' thread may change the originals.

    def queues_to_poll(self) -> Collection[str]:
        return [*self._consumers]

    def note_messages_in(self, queues: Collection[str]) -> None:
        if consumed := [queue for queue in queues if queue in self._consumers]:
            self._to_look_at.update(dict.fromkeys(consumed))
            self._alarm.set()

    def renew_leases(self) -> None:
        for channel in [*self.channels]:
            if not channel.renew_leases():
                self._has_lost_messages = True
                self._alarm.set()
        for temporary in [*self.temporary.values()]:
            for binding in temporary.bindings if temporary.stored_name in self._consumers else ():
                store.bind(binding, is_temporary=True)

    # Delivering, on the consumers' thread

    @cached_property
    def _alarm(self) -> watcher.Alarm:
        return watcher.Alarm()

    def look_again(self) -> None:
        if self._to_look_at:
            self._alarm.set()

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        self._hub = loop
        loop.add_reader(self._alarm.fileno(), self._on_alarm)

    def _on_alarm(self) -> None:
        self._alarm.clear()
        for _ in range(MOST_AT_ONCE):
            if not self._deliver_one():
                return
        self._alarm.set()

    def drain_events(self, connection: Any, timeout: float | None = None, **kwargs: Any) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        poll = select.poll()
        poll.register(self._alarm.fileno(), select.POLLIN)
        while not self._deliver_one():
            if not poll.poll(None if deadline is None else 1000 * max(deadline - time.monotonic(), 0)):
                raise TimeoutError
            self._alarm.clear()

    def _deliver_one(self) -> bool:
        if self._has_lost_messages:
            # A worker was cut off for longer than a lease, and another has taken a message that waits here
            # for its time or for a process. Both would run it. Only a lost connection makes Celery drop it.
            self._has_lost_messages = False
            raise Unavailable("The leases of some messages ran out, and other consumers have taken them.")
        for stored_name in [*self._to_look_at]:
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
        room = consumer.channel.qos.can_consume_max_estimate() if consumer and consumer.acknowledges else None
        if room == 0:
            return
        # Before the query, or a ring that came during it would be forgotten.
        del self._to_look_at[stored_name]
        if consumer is None:
            return
        limit = min(room or MOST_AT_ONCE, MOST_AT_ONCE)
        try:
            messages = consumer.channel.take(consumer.queue, limit, acknowledges=consumer.acknowledges)
        except Unavailable as error:  # The watcher will find the messages when the database is back.
            logger.debug("Cannot take messages: %s", error)
            return
        self._arrived.extend((consumer.queue, message) for message in messages)
        if len(messages) == limit:
            self._to_look_at[stored_name] = None

    def close_connection(self, connection: Any) -> None:
        super().close_connection(connection)
        if self._hub and not self.is_inherited:
            self._hub.remove(self._alarm.fileno())
        self._hub = None

    def driver_version(self) -> str:
        return "N/A"
