"""Counting what a block sends to the database. Django's own helpers do not see the engine's plain SQL."""

import math
from contextlib import contextmanager
from unittest.mock import patch

from django.db import DEFAULT_DB_ALIAS, connection, connections

from tasks_app.engine.database import db, dead_rows


@contextmanager
def round_trips(at_most=None):
    """Yield a list of the SQL of each, through the ORM or not, but for savepoints."""
    sent, script_on = [], db.script_on

    def through_the_orm(execute, sql, *rest):
        if "SAVEPOINT" not in sql:
            sent.append(sql)
        return execute(sql, *rest)

    def plain(on, statements, parameters):
        if on is connections[DEFAULT_DB_ALIAS]:
            sent.append(";".join(statements))
        return script_on(on, statements, parameters)

    with (
        connection.execute_wrapper(through_the_orm),
        patch.object(db, "script_on", plain),
        patch.object(dead_rows, "SLOW_SECONDS", math.inf),  # After a slow read, a claim asks about dead rows.
    ):
        yield sent
    assert at_most is None or len(sent) <= at_most, "\n".join(sent)
