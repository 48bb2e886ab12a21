"""A step that runs SQL, on a connection that nothing else uses."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import msgspec
from django.db import DEFAULT_DB_ALIAS, Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app import conf
from tasks_app.api.context import current_task
from tasks_app.core import django_internals
from tasks_app.engine.database import drivers
from tasks_app.engine.database.dialects import VENDORS, as_json
from tasks_app.exceptions import InvalidInput
from tasks_app.jobs.steps import placeholders
from tasks_app.jobs.steps.base import Step, StepFailed

DATABASES: conf.Setting[list[str]] = conf.Setting("SCHEDULER_SQL_DATABASES", list[str], [])
CANCEL_AGAIN_SECONDS = 1.0

# PostgreSQL counts its timeout in milliseconds, in 32 bits.
Timeout = Annotated[float, msgspec.Meta(gt=0, le=2_000_000)]


@dataclass(frozen=True)
class SQL(Step, type="belfry.sql"):
    """Run SQL statements and discard any rows. An error rolls all of them back."""

    privileged = True

    command: str = field(metadata={"help": "One statement, or several with ; between.", "multiline": True})
    database: str = field(default=DEFAULT_DB_ALIAS, metadata={"help": "A name in the DATABASES setting."})
    statement_timeout: Timeout = field(default=300.0, metadata={"help": "In seconds."})
    transaction: bool = field(
        default=True, metadata={"help": "Switch off for what cannot run in a transaction, such as VACUUM."}
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.command.strip():
            raise InvalidInput("An SQL step needs a command.")
        if "\0" in self.command:
            raise InvalidInput("SQL cannot hold a NUL character.")

    def check(self) -> None:
        allowed = [name for name in connections if not DATABASES.value or name in DATABASES.value]
        if self.database not in allowed:
            raise InvalidInput(
                f"SQL steps cannot use the database {self.database!r}. They can use: {', '.join(allowed)}."
            )
        if connections[self.database].vendor not in VENDORS:
            raise InvalidInput(f"SQL steps run on PostgreSQL and SQLite, and {self.database!r} is neither.")

    def describe(self) -> str:
        return self.command

    def run(self) -> None:
        self.check()
        connection = connections.create_connection(self.database)
        execute = self._on_sqlite if connection.vendor == "sqlite" else self._on_postgresql
        try:
            connection.ensure_connection()
            with django_internals.driver_call(connection):
                current_task().output = execute(connection)
        except Error as error:
            raise StepFailed(f"The SQL failed: {error}") from error
        finally:
            connection.close()  # Which rolls back what was not committed.

    def _on_postgresql(self, connection: BaseDatabaseWrapper) -> str:
        driver, session = drivers.of(connection), connection.connection
        command, values = self.command, _values_to_bind()
        if values and (template := placeholders.for_psycopg(command, values)):
            # The driver binds on the client, as for every query of Django's, so a script stays one.
            command = connection.ops.compose_sql(template, values)  # type: ignore[attr-defined]
        if self.transaction:
            milliseconds = math.ceil(self.statement_timeout * 1000)
            driver.run(connection, ["BEGIN", f"SET LOCAL statement_timeout = {milliseconds}"], {})
            lines = driver.run_text(session, command)
            driver.run(connection, ["COMMIT"], {})
        else:
            # Behind PgBouncer, a setting for the whole session would reach other clients.
            with _called_when_overdue(self.statement_timeout, partial(driver.cancel, session)):
                lines = driver.run_text(session, command)
        return "".join(f"{line}\n" for line in lines)

    def _on_sqlite(self, connection: BaseDatabaseWrapper) -> str:
        session = connection.connection
        deadline = time.monotonic() + self.statement_timeout
        # Calling into Python also lets a cancel's signal through.
        session.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        script = f"BEGIN IMMEDIATE; {self.command}" if self.transaction else self.command
        try:
            if values := _values_to_bind():
                for statement in placeholders.sqlite_statements(script):
                    deque(session.execute(statement, values), maxlen=0)  # It runs as its rows are read.
            else:
                session.executescript(script)
        except session.OperationalError as error:
            if time.monotonic() > deadline:
                raise session.OperationalError("cancelled by the statement timeout") from error
            raise
        session.commit()
        return f"Rows changed: {session.total_changes}\n"


def _values_to_bind() -> dict[str, object]:
    params = current_task().params
    return {
        name: as_json(value) if isinstance(value, list | dict) else value for name, value in params.items()
    }


@contextmanager
def _called_when_overdue(seconds: float, cancel: Callable[[], None]) -> Iterator[None]:
    """Again and again, since PostgreSQL ignores a cancel that comes before the statement has begun."""
    is_over = threading.Event()

    def keep_cancelling(patience: float) -> None:
        while not is_over.wait(patience):
            cancel()
            patience = CANCEL_AGAIN_SECONDS

    try:
        threading.Thread(target=keep_cancelling, args=[seconds], daemon=True).start()
        yield
    finally:
        is_over.set()
