"""Kombu's channel: declaring queues, and sending, taking and acknowledging messages.

Kombu's interface for transports includes methods whose names begin with an underscore, such as `_new_queue`.
"""

from contextlib import suppress
from functools import partial
from typing import Any
from uuid import uuid4

from kombu.transport import virtual
from kombu.utils.json import dumps, loads

from tasks_app.broker import store
from tasks_app.broker.access import Unavailable
from tasks_app.broker.dispatcher import Consumer, Dispatcher, Message, TemporaryQueue
from tasks_app.broker.leases import Leases
from tasks_app.broker.store import Binding

MOST_PRIORITY = 255
# How long a command or an event waits for a consumer that does not keep up, and a transient message for any.
TEMPORARY_SECONDS = 300.0
TRANSIENT_SECONDS = 86400.0
TRANSIENT = 1  # AMQP's delivery mode.


class Channel(virtual.Channel):
    supports_fanout = True
    do_restore = False  # An unacknowledged message is still in its table, so kombu need not resend it.
    max_priority = MOST_PRIORITY

    def __init__(self, connection: Any, **kwargs: Any) -> None:
        super().__init__(connection, **kwargs)
        self._dispatcher: Dispatcher = connection.dispatcher
        self._leases = Leases()
        self._dispatcher.leases.add(self._leases)

    # Queues and bindings

    def _new_queue(self, queue: str, auto_delete: bool = False, **kwargs: Any) -> None:
        if auto_delete:
            self._dispatcher.temporary.setdefault(queue, TemporaryQueue(queue))

    def _size(self, queue: str) -> int:
        return 0 if queue in self._dispatcher.temporary else store.size(queue)

    def _purge(self, queue: str) -> int:
        return store.purge(self._dispatcher.stored_name(queue))

    def _queue_bind(self, exchange: str, routing_key: str, pattern: str | None, queue: str) -> None:
        temporary = self._dispatcher.temporary.get(queue)
        # Each consumer of a broadcast gets a queue of its own, from when it begins to consume. Otherwise a
        # worker that is killed and started again under its name would obey the commands that it missed.
        is_broadcast = self.typeof(exchange).type == "fanout"
        if temporary and is_broadcast and temporary.stored_name == queue:
            temporary.stored_name = f"{queue}.{uuid4().hex}"
        binding = Binding(exchange, routing_key or "", pattern or "", self._dispatcher.stored_name(queue))
        if temporary:
            temporary.bindings.append(binding)
        if not (temporary and is_broadcast):
            store.bind(binding, is_temporary=bool(temporary))

    def queue_unbind(
        self, queue: str, exchange: Any = None, routing_key: str = "", *args: Any, **kwargs: Any
    ) -> None:
        self.state.binding_delete(queue, exchange, routing_key)
        store.unbind(Binding(exchange, routing_key, "", self._dispatcher.stored_name(queue)))
        if temporary := self._dispatcher.temporary.get(queue):
            temporary.bindings = [each for each in temporary.bindings if each[:2] != (exchange, routing_key)]

    def queue_delete(
        self, queue: str, if_unused: bool = False, if_empty: bool = False, **kwargs: Any
    ) -> None:
        if not (if_empty and self._size(queue)):
            stored_name = self._dispatcher.stored_name(queue)
            self._dispatcher.temporary.pop(queue, None)
            self.state.queue_bindings_delete(queue)
            store.delete_queue(stored_name)

    def after_reply_message_received(self, queue: str) -> None:
        """Kombu would delete the reply queue here, but `basic_cancel` has already done so."""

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

    def _take(self, queue: str, limit: int, *, acknowledges: bool) -> list[Message]:
        stored_name, messages = self._dispatcher.stored_name(queue), []
        for taken in store.take(stored_name, limit, on_lease=acknowledges):
            # A channel gets one of its own messages again if the lease has run out, as during an outage.
            is_held_already = taken.id in self._leases
            if acknowledges:
                self._leases.add(stored_name, taken)
            if is_held_already:
                # It has counted towards the limit, so the queue may hold another that would have fitted.
                self._dispatcher.note_messages_in([stored_name])
                continue
            messages.append(message := loads(taken.content))
            message["properties"]["delivery_tag"] = str(taken.id)
            message["properties"]["delivery_info"]["redelivered"] = taken.deliveries > 1
        return messages

    def basic_get(self, queue: str, no_ack: bool = False, **kwargs: Any) -> Any:
        for raw in self._take(queue, 1, acknowledges=not no_ack):
            message: Any = self.message_to_python(raw)
            if not no_ack:
                self.qos.append(message, message.delivery_tag)
                self._dispatcher.update_watcher()
            return message
        return None

    def basic_consume(self, queue: str, no_ack: bool, callback: Any, consumer_tag: Any, **kwargs: Any) -> Any:
        if temporary := self._dispatcher.temporary.get(queue):
            for binding in temporary.bindings:
                store.bind(binding, is_temporary=True)
        super().basic_consume(queue, no_ack, callback, consumer_tag, **kwargs)
        take = partial(self._take, queue, acknowledges=not no_ack)
        capacity = (lambda: None) if no_ack else self.qos.can_consume_max_estimate
        self._dispatcher.add_consumer(Consumer(queue, take, capacity))

    def basic_cancel(self, consumer_tag: str) -> None:
        queue = self._tag_to_queue.get(consumer_tag)
        super().basic_cancel(consumer_tag)
        if queue is None or self.connection is None or self._dispatcher.is_inherited:
            return
        self._leases.give_back(self._dispatcher.remove_consumer(queue))
        if queue in self._dispatcher.temporary:
            with suppress(Unavailable):  # Its bindings and messages then expire by themselves.
                self.queue_delete(queue)
        self._dispatcher.update_watcher()

    def basic_qos(self, *args: Any, **kwargs: Any) -> None:
        super().basic_qos(*args, **kwargs)
        self._dispatcher.note_free_capacity()

    def basic_ack(self, delivery_tag: str, multiple: bool = False) -> None:
        self._settle(delivery_tag, requeue=False)

    def basic_reject(self, delivery_tag: str, requeue: bool = False) -> None:
        self._settle(delivery_tag, requeue=requeue)

    def basic_recover(self, requeue: bool = False) -> None:
        for message_id in self._leases.ids:
            self._settle(str(message_id), requeue=True)

    def _settle(self, delivery_tag: str, *, requeue: bool) -> None:
        if (message_id := int(delivery_tag)) not in self._leases:
            return
        self.qos.ack(delivery_tag)
        try:
            if requeue:
                self._leases.give_back([message_id])
            else:
                self._leases.acknowledge(message_id)
        finally:
            self._dispatcher.note_free_capacity()
            self._dispatcher.update_watcher()

    def close(self) -> None:
        was_open = self.connection is not None
        super().close()
        if was_open and not self._dispatcher.is_inherited:
            self._leases.give_back(self._leases.ids)
            self._dispatcher.leases.discard(self._leases)
            self._dispatcher.update_watcher()
