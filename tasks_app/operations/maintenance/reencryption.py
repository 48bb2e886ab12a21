"""Bringing all that is stored under the first encryption key, so that the others can be retired."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from django.apps import apps
from django.db import Error
from django.db.models import Model, Q, QuerySet, TextField, Value
from django.db.models.functions import Cast

from tasks_app.core import encryption
from tasks_app.engine.database import chunked
from tasks_app.models import FutureTask, WorkerTask

PAGE_ROWS = 200  # Each may be megabytes.
MOST_PASSES = 3

_LIVE_TABLES = WorkerTask, FutureTask


class Report(NamedTuple):
    rewritten: int
    unreadable: dict[str, int]  # By table, the values that no key fits.
    is_complete: bool  # Whether the last pass found nothing under an older key.


def reencrypt() -> Report:
    """Workers may go on meanwhile. They may copy a value that a pass has yet to write, so another follows."""
    encryption.require_keys()
    rewritten = 0
    for _ in range(MOST_PASSES):
        is_complete, unreadable = True, dict[tuple[str, str, Any], int]()
        for column in _columns():
            for table, pk, old in column.values():
                new, failures = encryption.reencrypt(old)
                if failures:
                    unreadable[table, column.name, pk] = failures
                if new != old:
                    is_complete = False
                    rewritten += column.replace(pk, old, new)
        if is_complete:
            break
    by_table = Counter[str]()
    for (table, _name, _pk), failures in unreadable.items():
        by_table[table] += failures
    return Report(rewritten, dict(by_table), is_complete)


class _Column(NamedTuple):
    """A column of one table, or of several between which rows move and keep their ids."""

    models: list[type[Model]]
    name: str

    def values(self) -> Iterator[tuple[str, Any, str]]:
        """Yield the table, the key and the text of each row that holds a token."""
        for keys in self._marked_keys():
            for start in range(0, len(keys), PAGE_ROWS):
                yield from self._read(Q(pk__in=keys[start : start + PAGE_ROWS]), "table", "pk", "stored")

    def replace(self, pk: Any, old: str, new: str) -> int:
        """One row at a time, so that it holds no lock while it waits for another. A newer value stays."""
        changes = {self.name: Value(new, TextField())}
        return sum(rows.filter(pk=pk, stored=old).update(**changes) for rows in self._tables())

    def _marked_keys(self) -> Iterator[list[Any]]:
        """Search one stretch of keys at a time, so that no statement reads a whole table."""
        beyond, size = Q(), chunked.READ_ROWS
        while True:
            try:
                keys = (rows.filter(beyond).values_list("pk", flat=True) for rows in self._tables())
                ends = [end for each in keys for end in each.order_by("pk")[size - 1 : size]]
                found = self._read((beyond & Q(pk__lte=min(ends))) if ends else beyond, "pk")
            except Error as error:
                size = chunked.smaller_size(size, error)
                continue
            yield [pk for (pk,) in found]
            if not ends:
                return
            beyond = Q(pk__gt=min(ends))

    def _read(self, among: Q, *fields: str) -> list[Any]:
        """In one statement, or a row that moves to a table which has just been read would be missed."""
        first, *others = (
            rows.filter(among, stored__contains=encryption.MARKER).order_by().values_list(*fields)
            for rows in self._tables()
        )
        return [*(first.union(*others, all=True) if others else first)]

    def _tables(self) -> Iterator[QuerySet[Any]]:
        for model in self.models:
            stored = Cast(self.name, TextField())
            yield model._base_manager.annotate(table=Value(model._meta.db_table), stored=stored)


def _columns() -> list[_Column]:
    """Live tasks come first and last, since one may end during a pass, or be retried from the history."""
    live, others = dict[str, list[type[Model]]](), []
    for model in apps.get_app_config("tasks_app").get_models():
        if model._meta.managed and not model._meta.proxy:
            for field in model._meta.concrete_fields:
                if field.get_internal_type() == "TextField" and not field.primary_key:
                    if model in _LIVE_TABLES:
                        live.setdefault(field.name, []).append(model)
                    else:
                        others.append(_Column([model], field.name))
    of_live = [_Column(models, name) for name, models in live.items()]
    return [*of_live, *others, *of_live]
