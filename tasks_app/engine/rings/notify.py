"""Rings on PostgreSQL: NOTIFY and LISTEN."""

from collections.abc import Iterable

from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app.core import django_internals
from tasks_app.engine.database import drivers, prepared

MAX_LINE = 7999  # PostgreSQL's limit on the payload of a NOTIFY.


def statements(channel: str, lines: Iterable[str]) -> list[str]:
    return [f"NOTIFY {channel}, '{line.replace('%', '%%')}'" for line in lines]


class Session:
    """A connection that listens on one channel."""

    def __init__(self, connection: BaseDatabaseWrapper, channel: str) -> None:
        self._connection, self._channel = connection, channel
        self._driver = drivers.of(connection)
        self._payloads: list[str] = []

    def open(self) -> bool:
        """Begin to listen, and return whether rings can arrive here at all."""
        with django_internals.driver_call(self._connection):
            self._connection.connect()
            # A pooler would leave the LISTEN on a session that it goes on to lend to other clients. They
            # would get our rings, and their drivers would keep each one in memory.
            if prepared.is_pooled(self._driver, self._connection):
                return False
            self._driver.collect_notifications(self._connection.connection, self._payloads)
            self._run(f"LISTEN {self._channel}")
            # PostgreSQL delivers a session's own notification before it says that the statement is done.
            self._run(f"NOTIFY {self._channel}")
            self._driver.read_notifications(self._connection.connection, self._payloads)
            return "" in self._payloads

    def fileno(self) -> int:
        descriptor: int = self._connection.connection.fileno()
        return descriptor

    def read(self) -> list[str]:
        with django_internals.driver_call(self._connection):
            self._driver.read_notifications(self._connection.connection, self._payloads)
        heard = " ".join(self._payloads).split()
        self._payloads.clear()
        return heard

    def close(self) -> None:
        django_internals.force_close(self._connection)

    def _run(self, statement: str) -> None:
        self._driver.run(self._connection, (statement,), {})
