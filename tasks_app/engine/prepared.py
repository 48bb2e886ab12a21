"""A statement that PostgreSQL plans once for each session, where the session is really the engine's own."""

from hashlib import blake2b
from typing import Any

from tasks_app.engine import db
from tasks_app.engine.connection import is_own


class Prepared:
    """Its parameters are `%(name)s`, each with the SQL type that it is given here."""

    def __init__(self, statement: str, **types: str) -> None:
        self._statement = statement
        self._name = name = f"belfry_{blake2b(statement.encode(), digest_size=8).hexdigest()}"
        numbered = statement % {parameter: f"${number}" for number, parameter in enumerate(types, 1)}
        self._prepare = f"PREPARE {name} ({', '.join(types.values())}) AS {numbered}"
        # The plan outlasts the table's size.
        self._execute = (
            "SET LOCAL enable_seqscan = off",
            f"EXECUTE {name} ({', '.join(f'%({each})s' for each in types)})",
        )

    def run(self, connection: Any, **parameters: object) -> list[db.Row]:
        session, is_prepared = vars(connection).get(self._name, (None, False))
        if session is None or session is not connection.connection:
            if is_prepared := _keeps_its_session(connection):
                db.script_on(connection, (self._prepare,), {})
            vars(connection)[self._name] = connection.connection, is_prepared
        return db.script_on(connection, self._execute if is_prepared else (self._statement,), parameters)


def _keeps_its_session(connection: Any) -> bool:
    """A pooler such as PgBouncer greets its clients with a process id of its own making."""
    if connection.vendor != "postgresql" or not is_own(connection):
        return False
    [(pid,)] = db.script_on(connection, ("SELECT pg_backend_pid()",), {})
    return bool(pid == connection.connection.info.backend_pid)
