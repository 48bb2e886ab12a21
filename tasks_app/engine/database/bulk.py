"""Writing any number of rows with one statement, and with no model instances."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache, lru_cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS, connections, models

from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import Columns

Values = dict[str, Any]  # By column or parameter, as the database holds them.


def select_values(columns: Columns, constants: Mapping[str, tuple[str, Any]] = {}) -> tuple[str, Values]:
    """Return a SELECT that yields the given columns, and its parameters. A uniform column travels once."""
    first = next(iter(columns))
    count = len(columns[first][1])
    varying = {name: column for name, column in columns.items() if column[1].count(column[1][0]) < count}
    if count > 1 and not varying:
        varying = {first: columns[first]}
    uniform = {name: (kind, values[0]) for name, (kind, values) in columns.items() if name not in varying}
    uniform.update(constants)
    expressions, source, parameters = db.dialect().table(varying) if varying else ({}, "", {})
    for name, (kind, value) in uniform.items():
        expressions[name] = db.dialect().constant(name, kind)
        parameters[name] = value
    selected = ", ".join(f"{expressions[name]} AS {name}" for name in (*columns, *constants))
    return f"SELECT {selected} FROM {source}" if source else f"SELECT {selected}", parameters


def among(name: str, ids: Sequence[int]) -> tuple[str, Values]:
    """Like `db.among`, with the ids in parameters of that name, so that the statement can be prepared."""
    if ids and len({*ids}) == (last := max(ids)) - (first := min(ids)) + 1:
        return f"BETWEEN %({name}_first)s AND %({name}_last)s", {f"{name}_first": first, f"{name}_last": last}
    return db.dialect().among_numbers(name), {name: db.dialect().number_list(ids)}


def insert_one(model: type[models.Model], row: Mapping[str, Any]) -> int:
    return insert(model, transposed([row]))[0]


def insert(
    model: type[models.Model],
    columns: Mapping[str, Sequence[Any]],
    shared: Mapping[str, Any] = {},
    *,
    computed: Mapping[str, str] = {},
    then: db.Statements = (),
) -> list[int]:
    """Insert rows, given as columns plus the values that all of them share. Return their ids in order.

    Values are as the database holds them, so JSON is text. Omitted columns get their `db_default`.
    A single row may have `computed` columns, from SQL. The statements in `then` share the round trip.
    """
    kinds, row = _column_kinds(model), dict(shared)
    if len(next(iter(columns.values()))) == 1:
        row.update((name, values[0]) for name, values in columns.items())
        statement, parameters = _insertion(model, (*row,), (*computed.items(),)), _as_stored(row)
    else:
        constants = {name: (kinds[name], value) for name, value in _as_stored(row).items()}
        select, parameters = select_values(_typed(model, columns), constants)
        names = ", ".join((*columns, *shared))
        statement = f"INSERT INTO {model._meta.db_table} ({names}) {select} RETURNING id"
    return sorted([row[0] for row in db.script((statement, *then), **parameters)])


@lru_cache(maxsize=256)
def _insertion(
    model: type[models.Model], names: tuple[str, ...], computed: tuple[tuple[str, str], ...]
) -> str:
    values = {name: f"%({name})s" for name in names} | dict(computed)
    table = model._meta.db_table
    statement = (
        f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join(values.values())}) RETURNING id"
    )
    return statement if computed else db.Preparable(statement)


def insert_rows(model: type[models.Model], rows: Sequence[Mapping[str, Any]]) -> list[int]:
    """Like `insert`, for rows that all have the same keys."""
    return insert(model, transposed(rows)) if rows else []


def update_rows(model: type[models.Model], rows: Sequence[Mapping[str, Any]]) -> None:
    """Give rows, which all have `id` and the same other keys, their own values in one statement."""
    if not rows:
        return
    select, parameters = select_values(_typed(model, transposed(rows)))
    changes = ", ".join(f"{name} = new.{name}" for name in rows[0] if name != "id")
    table = model._meta.db_table
    db.query(f"UPDATE {table} SET {changes} FROM ({select}) AS new WHERE {table}.id = new.id", **parameters)


def transposed(rows: Sequence[Mapping[str, Any]]) -> dict[str, Sequence[Any]]:
    return {name: [row[name] for row in rows] for name in rows[0]}


def _as_stored(row: Mapping[str, Any]) -> Values:
    return {
        name: _stored_time(value) if isinstance(value, datetime) else value for name, value in row.items()
    }


def _stored_time(moment: datetime | None) -> Any:
    return connections[DEFAULT_DB_ALIAS].ops.adapt_datetimefield_value(moment)


def _typed(model: type[models.Model], columns: Mapping[str, Sequence[Any]]) -> Columns:
    kinds = _column_kinds(model)
    typed: Columns = {}
    for name, values in columns.items():
        if isinstance(model._meta.get_field(name), models.DateTimeField):
            adapted = {value: _stored_time(value) for value in set(values)}
            values = [adapted[value] for value in values]
        typed[name] = kinds[name], values
    return typed


@cache
def _column_kinds(model: type[models.Model]) -> dict[str, str]:
    connection = connections[DEFAULT_DB_ALIAS]
    # Without its length, since a cast to varchar(n) would cut a long value short instead of refusing it.
    return {
        str(field.column): str(field.cast_db_type(connection)).partition("(")[0]
        for field in model._meta.concrete_fields
    }
