"""Working on any number of rows in statements that are small enough for a `statement_timeout`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from django.db import Error, connection, transaction
from django.db.models import Model, QuerySet

from tasks_app.engine.database import db, db_errors

T = TypeVar("T")

DELETED_ROWS = 5000
READ_ROWS = 20_000


def smaller_size(size: int, error: Error) -> int:
    """Return the size to try after an error. Raise that instead if a smaller statement cannot help."""
    if size == 1 or db.in_transaction() or not db_errors.is_too_slow(error):
        raise error
    return size // 2


def ids_of(rows: QuerySet[Any]) -> Iterator[int]:
    """Yield the ids of any number of rows, in order, from statements that each return only so many."""
    ids = rows.order_by("pk").values_list("pk", flat=True)
    page = [*ids[:READ_ROWS]]
    yield from page
    while len(page) == READ_ROWS:
        page = [*ids.filter(pk__gt=page[-1])[:READ_ROWS]]
        yield from page


def read_in_one_snapshot(values: QuerySet[Any, T]) -> list[T]:
    """Return a column of any length. Unlike `ids_of`, this misses no row that moves meanwhile."""
    if connection.vendor != "postgresql":
        return [*values]
    if len(found := [*values[:READ_ROWS]]) < READ_ROWS:
        return found
    # A cursor keeps one snapshot, while each fetch is a statement of its own. Django's may be switched off.
    query, parameters = values.query.sql_with_params()
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"DECLARE belfry_rows NO SCROLL CURSOR FOR {query}", parameters)
        found = []
        while rows := db.query(f"FETCH {READ_ROWS} FROM belfry_rows"):
            found += [value for (value,) in rows]
        cursor.execute("CLOSE belfry_rows")
    return found


def scan(model: type[Model], read: Callable[[QuerySet[Any]], Iterable[T]]) -> Iterator[T]:
    """Yield what `read` finds in a whole table, which it is given one stretch of ids at a time."""
    rest, size = model._base_manager.all(), READ_ROWS
    while True:
        try:
            last = [*rest.order_by("pk").values_list("pk", flat=True)[size - 1 : size]]
            found = [*read(rest.filter(pk__lte=last[0]) if last else rest)]
        except Error as error:
            size = smaller_size(size, error)
            continue
        yield from found
        if not last:
            return
        rest = model._base_manager.filter(pk__gt=last[0])


def delete(rows: QuerySet[Any]) -> None:
    """Delete any number of rows, in statements that each take only so many."""
    size = DELETED_ROWS
    while True:
        try:
            deleted, _ = rows.filter(pk__in=rows.values("pk")[:size]).delete()
        except Error as error:
            size = smaller_size(size, error)
            continue
        if deleted < size:
            return
