"""What differs between psycopg 3 and psycopg2. Belfry works on whichever Django has found."""

import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from django.db.backends.base.base import BaseDatabaseWrapper

if TYPE_CHECKING:
    from tasks_app.core.psycopg_internals import Scripts

Row = tuple[Any, ...]

# libpq's states of a connection.
IDLE, IN_ERROR, CLOSED = 0, 3, 4
LOOK_SECONDS = 0.1
GIVES_NO_ROWS = re.compile(
    r"\s*(SET|BEGIN|COMMIT|SAVEPOINT|EXECUTE belfry_write|(INSERT|UPDATE|DELETE)\b(?!.*\bRETURNING\b))", re.S
)


class BestEffort(str):
    """The last statement of a script on a connection in autocommit. It runs once the others are committed.

    They stand even if it fails, so its error is not raised. After a caller's own BEGIN, it is like any other.
    """

    __slots__ = ()


class Psycopg3:
    def run(self, connection: Any, statements: Sequence[str], parameters: Mapping[str, Any]) -> list[Row]:
        """Send the statements in one round trip, and return all the rows that they give."""
        scripts: Scripts | None = vars(connection).get("belfry_scripts")
        if scripts is None or scripts.connection is not connection.connection:
            from tasks_app.core import psycopg_internals

            scripts = connection.belfry_scripts = psycopg_internals.Scripts(connection.connection)
        if statements and type(statements[-1]) is BestEffort and self.state(connection.connection) == IDLE:
            # A script is one transaction. BEGIN takes in what came before it, and lets COMMIT end it early.
            essential = (*statements[:-1], "BEGIN", "COMMIT")
            return scripts.run(";".join((*essential, statements[-1])), parameters, len(essential))
        return scripts.run(";".join(statements), parameters)

    def state(self, raw: Any) -> int:
        state: int = raw.pgconn.transaction_status
        return state

    def cancel(self, raw: Any) -> None:
        raw.cancel_safe()

    def collect_notifications(self, raw: Any, payloads: list[str]) -> None:
        """From now on, keep the notifications that arrive while a statement runs."""
        raw.add_notify_handler(lambda notification: payloads.append(notification.payload))

    def read_notifications(self, raw: Any, payloads: list[str]) -> None:
        """Add the notifications that have arrived, without waiting for any."""
        raw.pgconn.consume_input()
        while notification := raw.pgconn.notifies():
            payloads.append(notification.extra.decode(errors="replace"))

    def run_text(self, raw: Any, text: str) -> list[str]:
        """Drop each row as it arrives, and return a line for each statement, such as `DELETE 3`."""
        from tasks_app.core import psycopg_internals

        return psycopg_internals.run_dropping_rows(raw, text)


class Psycopg2:
    """Of several statements that are sent together, it shows only the last one's result."""

    def run(self, connection: Any, statements: Sequence[str], parameters: Mapping[str, Any]) -> list[Row]:
        """Make a round trip for each statement that may give rows. The others ride along."""
        if not statements:
            return []
        if type(statements[-1]) is BestEffort and self.state(connection.connection) == IDLE:
            rows = self.run(connection, statements[:-1], parameters)
            with suppress(connection.Database.Error):
                self._send(connection.connection, statements[-1:], parameters)
            return rows
        raw, trips = connection.connection, self._trips(statements)
        is_in_transaction = not raw.autocommit or self.state(raw) != IDLE or trips[0].startswith("BEGIN")
        if len(trips) == 1 or is_in_transaction:
            return self._send(raw, trips, parameters)
        try:  # They must still be one transaction, as they would be in one trip.
            return self._send(raw, self._trips(("BEGIN", *statements, "COMMIT")), parameters)
        except BaseException:
            with suppress(raw.Error):
                raw.cursor().execute("ROLLBACK")
            raise

    def _trips(self, statements: Sequence[str]) -> list[str]:
        trips: list[list[str]] = [[]]
        for statement in statements[:-1]:
            trips[-1].append(statement)
            if not GIVES_NO_ROWS.match(statement):
                trips.append([])
        trips[-1].append(statements[-1])
        return [";".join(trip) for trip in trips]

    def _send(self, raw: Any, trips: Sequence[str], parameters: Mapping[str, Any]) -> list[Row]:
        rows: list[Row] = []
        with raw.cursor() as cursor:
            for trip in trips:
                # Without parameters it would leave %% as it is.
                cursor.execute(trip, parameters or {"": None})
                if cursor.description:
                    rows += cursor.fetchall()
        return rows

    def state(self, raw: Any) -> int:
        state: int = raw.info.transaction_status
        return state

    def cancel(self, raw: Any) -> None:
        raw.cancel()

    def collect_notifications(self, raw: Any, payloads: list[str]) -> None:
        """It keeps them without being asked."""

    def read_notifications(self, raw: Any, payloads: list[str]) -> None:
        raw.poll()
        payloads += [notification.payload for notification in raw.notifies]
        raw.notifies.clear()

    def run_text(self, raw: Any, text: str) -> list[str]:
        """Return a line for the last statement. A thread does the waiting, which no signal could end."""
        cursor = raw.cursor()
        with ThreadPoolExecutor(1, "belfry-sql") as thread:
            running = thread.submit(cursor.execute, text)
            try:
                while wait([running], LOOK_SECONDS).not_done:
                    pass
            finally:
                while not running.done():
                    self.cancel(raw)
                    wait([running], LOOK_SECONDS)
        running.result()
        return [cursor.statusmessage]


Driver = Psycopg3 | Psycopg2


def of(connection: BaseDatabaseWrapper) -> Driver:
    """The driver of a connection to PostgreSQL."""
    return Psycopg2() if connection.Database.__name__ == "psycopg2" else Psycopg3()  # type: ignore[attr-defined]
