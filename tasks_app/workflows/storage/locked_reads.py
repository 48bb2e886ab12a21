"""Reading runs for update in plain SQL.

The ending of each step comes here, and the ORM would spend a fifth of the step on compiling the query.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.db import DEFAULT_DB_ALIAS
from django.db.models import DateTimeField

from tasks_app.engine.database import bulk, db
from tasks_app.models import WorkflowRun
from tasks_app.workflows.storage import encrypted, store


class Locked(NamedTuple):
    runs: list[WorkflowRun]  # Decrypted, and kept from other writers until the commit.
    read_at: datetime | None  # The database's time, if there are any runs.


def _converter(field: object) -> Callable[[Any], Any] | None:
    """What turns the driver's value into the model's, if they differ."""
    return db.to_datetime if isinstance(field, DateTimeField) else getattr(field, "from_db_value", None)


_CONVERTERS = {field.attname: _converter(field) for field in WorkflowRun._meta.concrete_fields}


def by_id(ids: Sequence[int], *, skip_locked: bool) -> Locked:
    among, parameters = bulk.among("ids", ids)
    return _read(f"id {among} ORDER BY id", parameters, skip_locked=skip_locked)


def by_name(store_name: str, key: Any) -> Locked:
    """Like `store.named`, it takes any key."""
    if not store.is_id(key):
        return Locked([], None)
    return _read("key = %(key)s AND store = %(store)s", {"key": key, "store": store_name})


def _read(wanted: str, parameters: bulk.Values, *, skip_locked: bool = False) -> Locked:
    db.take_write_lock()
    sql = db.dialect()
    row_lock = sql.for_update and f"FOR NO KEY UPDATE {'SKIP LOCKED' if skip_locked else ''}"
    columns, table = ", ".join(_CONVERTERS), WorkflowRun._meta.db_table
    statement = db.Preparable(f"SELECT {sql.now}, {columns} FROM {table} WHERE {wanted} {row_lock}")
    rows = db.script(sql.by_index(statement), **parameters)
    return Locked([_run_of(row[1:]) for row in rows], db.to_datetime(rows[0][0]) if rows else None)


def _run_of(row: db.Row) -> WorkflowRun:
    values = [
        convert(value) if convert and value is not None else value
        for convert, value in zip(_CONVERTERS.values(), row, strict=True)
    ]
    return encrypted.decrypted(WorkflowRun.from_db(DEFAULT_DB_ALIAS, _CONVERTERS, values))
