"""A statement that PostgreSQL plans once for each session, where a connection keeps its session."""

from collections.abc import Mapping
from hashlib import blake2b
from typing import Any
from weakref import WeakKeyDictionary

from django.db import DatabaseError

from tasks_app.engine import db
from tasks_app.engine.connection import is_own

# A caller's connection may last for one request, which would not repay the preparing.
USES_BEFORE_PREPARING = 50
_NO_SUCH_STATEMENT, _DUPLICATE_STATEMENT = "26000", "42P05"
_IDLE = 0  # libpq's status of a session with no transaction.


class _Use:
    """Of one statement on one connection."""

    count = 0
    is_prepared = False


class Prepared:
    """Its parameters are `%(name)s`, each with the SQL type that it is given here."""

    def __init__(self, statement: str, types: Mapping[str, str], *, on_indexes: bool = False) -> None:
        self._statement = statement
        name = f"belfry_{blake2b(statement.encode(), digest_size=8).hexdigest()}"
        numbered = statement % {parameter: f"${number}" for number, parameter in enumerate(types, 1)}
        self._prepare = f"PREPARE {name} ({', '.join(types.values())}) AS {numbered}"
        # The plan outlasts the table's size.
        self._execute = (
            *["SET LOCAL enable_seqscan = off"] * on_indexes,
            f"EXECUTE {name} ({', '.join(f'%({each})s' for each in types)})",
        )
        self._uses: WeakKeyDictionary[object, _Use] = WeakKeyDictionary()

    def run(self, connection: Any, /, **parameters: object) -> list[db.Row]:
        if use := self._use_on(connection):
            try:
                use.count += 1
                if use.count == (1 if is_own(connection) else USES_BEFORE_PREPARING):
                    use.is_prepared = self._prepare_on(connection)
                if use.is_prepared:
                    return db.script_on(connection, self._execute, parameters)
            except DatabaseError as error:
                state = getattr(getattr(error.__cause__, "diag", None), "sqlstate", None)
                if state not in (_NO_SUCH_STATEMENT, _DUPLICATE_STATEMENT):
                    raise
                use.is_prepared = False  # Somebody else looks after this session, as with DISCARD ALL.
        return db.script_on(connection, (self._statement,), parameters)

    def _use_on(self, connection: Any) -> _Use | None:
        """None in a transaction, which a statement that has vanished would break."""
        if connection.vendor != "postgresql":
            return None
        connection.close_if_health_check_failed()
        if connection.connection is None:
            connection.ensure_connection()
        if not (connection.autocommit and connection.connection.info.transaction_status == _IDLE):
            return None
        return self._uses.get(connection.connection) or self._uses.setdefault(connection.connection, _Use())

    def _prepare_on(self, connection: Any) -> bool:
        """A pooler such as PgBouncer greets its clients with a process id of its own making."""
        [(pid,)] = db.script_on(connection, ("SELECT pg_backend_pid()",), {})
        if pid != connection.connection.info.backend_pid:
            return False
        db.script_on(connection, (self._prepare,), {})
        return True
