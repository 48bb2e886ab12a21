"""Counting what a block sends to the database. Django's own helpers do not see the engine's plain SQL."""

from contextlib import contextmanager
from unittest.mock import patch

from django.db import DEFAULT_DB_ALIAS, connection, connections

from tasks_app.engine import db
from tasks_app.engine.prepared import Prepared


@contextmanager
def round_trips(at_most=None):
    """Yield a list of the SQL of each, through the ORM or not, but for savepoints."""
    sent, script, run = [], db.script, Prepared.run

    def through_the_orm(execute, sql, *rest):
        if "SAVEPOINT" not in sql:
            sent.append(sql)
        return execute(sql, *rest)

    def plain(statements, /, **parameters):
        sent.append(";".join(statements))
        return script(statements, **parameters)

    def prepared(self, on, /, **parameters):
        if on is connections[DEFAULT_DB_ALIAS]:
            sent.append(self._statement)
        return run(self, on, **parameters)

    with (
        connection.execute_wrapper(through_the_orm),
        patch.object(db, "script", plain),
        patch.object(Prepared, "run", prepared),
    ):
        yield sent
    assert at_most is None or len(sent) <= at_most, "\n".join(sent)
