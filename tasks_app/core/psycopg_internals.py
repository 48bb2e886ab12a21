"""Every use of a private part of psycopg 3. Each has a test that fails when the part changes."""

from collections.abc import Iterator, Mapping
from typing import Any

from psycopg import Connection, errors, generators, pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGresult

Row = tuple[Any, ...]


class Scripts:
    """Sends statements with `%(name)s` parameters in one round trip, and returns all the rows they give.

    The public `ClientCursor` can do that too, but spends more time on a short statement than the server does,
    and sends BEGIN by itself. Tasks with start marks, as Celery's are by default, drain a fifth faster here.
    """

    def __init__(self, connection: Connection[Row]) -> None:
        self.connection = connection
        self._values = Transformer(connection)

    def run(self, script: str, parameters: Mapping[str, object], essential: int | None = None) -> list[Row]:
        """With `essential`, only the rows and errors of so many statements count."""
        connection, values = self.connection, self._values
        literals = {
            name.encode(): b"NULL" if value is None else values.as_literal(value)
            for name, value in parameters.items()
        }
        text, libpq = script.encode() % literals, connection.pgconn
        with connection.lock:
            if not connection.autocommit and libpq.transaction_status == pq.TransactionStatus.IDLE:
                text = self._begin() + text
            libpq.send_query(text)
            results = connection.wait(generators.execute(libpq))
        rows: list[Row] = []
        for result in results[:essential]:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise errors.error_from_result(result)
            if count := result.ntuples:
                values.set_pgresult(result)
                rows += values.load_rows(0, count, tuple)
        values.set_pgresult(None, set_loaders=False)
        return rows

    def _begin(self) -> bytes:
        level = self.connection.isolation_level
        return f"BEGIN ISOLATION LEVEL {level.name.replace('_', ' ')};".encode() if level else b"BEGIN;"


def run_dropping_rows(connection: Connection[Row], script: str) -> list[str]:
    """Return the status line of each statement."""
    lines, failure = [], None
    for result in _results_row_by_row(connection, script):
        if result.status in (pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT):
            raise errors.NotSupportedError("a step has no STDIN or STDOUT for COPY")
        if result.status == pq.ExecStatus.FATAL_ERROR:
            failure = failure or errors.error_from_result(result, connection.info.encoding)
        elif result.status != pq.ExecStatus.SINGLE_TUPLE and result.command_status:
            lines.append(result.command_status.decode())
    if failure:
        raise failure
    return lines


def _results_row_by_row(connection: Connection[Row], script: str) -> Iterator[PGresult]:
    """A cursor either keeps every row or takes only one statement."""
    libpq = connection.pgconn
    libpq.send_query(script.encode(connection.info.encoding))
    libpq.set_single_row_mode()
    connection.wait(generators.send(libpq))
    while result := connection.wait(generators.fetch(libpq)):
        yield result
