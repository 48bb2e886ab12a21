"""Kombu's transport, which stands for one connection. It ties its channels and its dispatcher to kombu."""

import os
from typing import Any

from kombu.transport import virtual

from tasks_app.broker import store
from tasks_app.broker.access import Unavailable
from tasks_app.broker.channel import Channel
from tasks_app.broker.dispatcher import Dispatcher


class Transport(virtual.Transport):
    Channel = Channel
    driver_type = driver_name = "belfry"
    can_parse_url = True  # It has no host, for which kombu would otherwise make one up and warn.
    connection_errors = (*virtual.Transport.connection_errors, Unavailable)
    implements = virtual.Transport.implements.extend(
        asynchronous=True, exchange_type=frozenset(["direct", "topic", "fanout"])
    )

    def __init__(self, client: Any, **kwargs: Any) -> None:
        super().__init__(client, **kwargs)
        self.dispatcher = Dispatcher(self._deliver)
        self._event_loop: Any = None

    def establish_connection(self) -> Any:
        store.check()
        self.dispatcher.pid = os.getpid()
        return super().establish_connection()

    def register_with_event_loop(self, connection: Any, loop: Any) -> None:
        self._event_loop = loop
        loop.add_reader(self.dispatcher.alarm.fileno(), self.dispatcher.deliver_ready)

    def drain_events(self, connection: Any, timeout: float | None = None, **kwargs: Any) -> None:
        self.dispatcher.deliver_next(timeout)

    def close_connection(self, connection: Any) -> None:
        super().close_connection(connection)
        if self._event_loop and not self.dispatcher.is_inherited:
            self._event_loop.remove(self.dispatcher.alarm.fileno())
        self._event_loop = None

    def driver_version(self) -> str:
        return "N/A"
