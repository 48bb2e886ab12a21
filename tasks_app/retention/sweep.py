"""Deleting any number of rows with flat memory and short transactions."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from django.db import connection
from django.db.models import Count, Max, Model, QuerySet

from tasks_app.engine import db
from tasks_app.models import TaskRun

CHUNK_ROWS = 5000

Key = int | str
# The rows, and the last of their keys.
Chunk = tuple[QuerySet[Model], Key]


class Extent(NamedTuple):
    size: int
    last: Key


@dataclass
class Expired:
    """Rows that may go."""

    label: str
    rows: QuerySet[Model]
    # Given for runs whose steps go with them.
    owner_kind: str | None = None
    # Whether a row can come into use again, as a run does that is resumed. Such rows are locked first.
    may_revive: bool = False
    # Given the keys of a chunk, it deletes what belongs to those rows without a foreign key.
    delete_parts: Callable[[list[Any]], None] | None = None

    @property
    def count(self) -> int:
        return self._extent.size

    def delete(self) -> Iterator[int]:
        """Delete them, and yield the size of each chunk once it is committed. It is safe to stop midway."""
        if not self.count:
            return
        # Each chunk goes on where the last one ended, so no row that stays is read twice.
        remaining, last = self.rows, None
        next_chunk = self._locked_chunk if self.may_revive else self._range_of_keys
        while last != self._extent.last:
            began = time.monotonic()
            with db.transaction():
                chunk, last = next_chunk(remaining)
                deleted = self._delete(chunk)
            yield deleted
            remaining = self.rows.filter(pk__gt=last)
            if connection.vendor == "sqlite":
                time.sleep(time.monotonic() - began)  # Other writers poll for its one lock, and would starve.

    def _range_of_keys(self, remaining: QuerySet[Model]) -> Chunk:
        last = self._keys(remaining)[CHUNK_ROWS - 1 :].first() or self._extent.last
        return remaining.filter(pk__lte=last), last

    def _locked_chunk(self, remaining: QuerySet[Model]) -> Chunk:
        keys = list(self._keys(remaining.select_for_update(skip_locked=True, no_key=True))[:CHUNK_ROWS])
        # The rule is applied again, to see whatever was committed just before the locks were taken.
        return self.rows.filter(pk__in=db.listed([*map(int, keys)])), keys[-1] if keys else self._extent.last

    def _keys(self, remaining: QuerySet[Model]) -> QuerySet[Model, Key]:
        return remaining.filter(pk__lte=self._extent.last).order_by("pk").values_list("pk", flat=True)

    def _delete(self, chunk: QuerySet[Model]) -> int:
        if self.owner_kind:
            TaskRun.objects.filter(owner_kind=self.owner_kind, owner_id__in=chunk.values("pk")).delete()
        if self.delete_parts:
            self.delete_parts([*chunk.values_list("pk", flat=True)])
        _, by_model = chunk.only("pk").delete()
        return by_model.get(self.rows.model._meta.label, 0)

    @cached_property
    def _extent(self) -> Extent:
        return Extent(**self.rows.aggregate(size=Count("*"), last=Max("pk")))
