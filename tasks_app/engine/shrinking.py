"""Working on any number of rows in statements that are small enough for a `statement_timeout`."""

from collections.abc import Iterator
from typing import Any

from django.db import Error
from django.db.models import QuerySet

from tasks_app.engine import db, db_errors

DELETED_ROWS = 5000
READ_ROWS = 20_000


def halved(size: int, error: Error) -> int:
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


def delete(rows: QuerySet[Any]) -> None:
    """Delete any number of rows, in statements that each take only so many."""
    size = DELETED_ROWS
    while True:
        try:
            deleted, _ = rows.filter(pk__in=rows.values("pk")[:size]).delete()
        except Error as error:
            size = halved(size, error)
            continue
        if deleted < size:
            return
