"""Deleting any number of rows with flat memory and short transactions, also under a `statement_timeout`."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from django.db import Error, connection
from django.db.models import Count, Max, Model, Q, QuerySet

from tasks_app.engine.database import chunked, db, db_errors
from tasks_app.models import TaskRun
from tasks_app.retention import needs

CHUNK_ROWS = 5000
WIDEST_STRETCH = 100_000

Key = int | str
# The rows, and the key to go on after, or None if no more follow.
Chunk = tuple[QuerySet[Model], Key | None]


class Stretch(NamedTuple):
    """The expired rows among so many keys that one statement can search them in time."""

    rows: QuerySet[Model]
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
        return sum(stretch.size for stretch in self._stretches)

    def delete(self) -> Iterator[int]:
        """Delete them, and yield the size of each chunk once it is committed. It is safe to stop midway."""
        for stretch in self._stretches:
            yield from self._delete_stretch(stretch)

    def _delete_stretch(self, stretch: Stretch) -> Iterator[int]:
        # Each chunk goes on where the last one ended, so no row that stays is read twice.
        remaining, size = stretch.rows, CHUNK_ROWS
        next_chunk = self._locked_chunk if self.may_revive else self._range_of_keys
        while True:
            began = time.monotonic()
            try:
                with db.transaction():
                    chunk, last = next_chunk(remaining, size)
                    deleted = self._delete(chunk)
            except Error as error:
                if not (
                    size == 1 and db_errors.is_too_slow(error) and self._delete_steps_of_first(remaining)
                ):
                    size = chunked.smaller_size(size, error)
                continue
            yield deleted
            if last in (None, stretch.last):
                return
            remaining, size = stretch.rows.filter(pk__gt=last), min(size + size // 8 + 1, CHUNK_ROWS)
            if connection.vendor == "sqlite":
                time.sleep(time.monotonic() - began)  # Other writers poll for its one lock, and would starve.

    def _range_of_keys(self, remaining: QuerySet[Model], size: int) -> Chunk:
        last = _keys(remaining)[size - 1 :].first()
        return (remaining if last is None else remaining.filter(pk__lte=last)), last

    def _locked_chunk(self, remaining: QuerySet[Model], size: int) -> Chunk:
        keys = list(_keys(remaining.select_for_update(skip_locked=True, no_key=True))[:size])
        # The rule is applied again, to see whatever was committed just before the locks were taken.
        return self.rows.filter(pk__in=db.id_list([*map(int, keys)])), keys[-1] if keys else None

    def _delete(self, chunk: QuerySet[Model]) -> int:
        if self.owner_kind:
            self._steps(chunk).delete()
        if self.delete_parts:
            self.delete_parts([*chunk.values_list("pk", flat=True)])
        _, by_model = chunk.only("pk").delete()
        return by_model.get(self.rows.model._meta.label, 0)

    def _steps(self, owners: QuerySet[Model]) -> QuerySet[TaskRun]:
        """Those with a `keep` of their own may outlive their owner."""
        steps = TaskRun.objects.filter(owner_kind=self.owner_kind, owner_id__in=owners.values("pk"))
        return steps.exclude(needs.has_keep())

    def _delete_steps_of_first(self, remaining: QuerySet[Model]) -> bool:
        """One row, such as a batch, may have more than a statement can delete. Return whether it had any."""
        if not self.owner_kind:
            return False
        steps = self._steps(self.rows.filter(pk=_keys(remaining).first()))
        had_steps = steps.exists()
        chunked.delete(steps)
        return had_steps

    @cached_property
    def _stretches(self) -> list[Stretch]:
        """The whole table is one if it can be searched in time, since an index may then find the rows."""
        stretches: list[Stretch] = []
        beyond, width = Q(), None
        while True:
            try:
                all_keys = _keys(QuerySet(self.rows.model).filter(beyond))
                end = all_keys[width - 1 :].first() if width else None
                rows = self.rows.filter(beyond, Q() if end is None else Q(pk__lte=end))
                found = rows.aggregate(size=Count("*"), last=Max("pk"))
            except Error as error:
                width = chunked.smaller_size(width or 2 * WIDEST_STRETCH, error)
                continue
            if found["size"]:
                stretches.append(Stretch(rows.filter(pk__lte=found["last"]), **found))
            if end is None:
                return stretches
            beyond = Q(pk__gt=end)


def _keys(rows: QuerySet[Model]) -> QuerySet[Model, Key]:
    return rows.order_by("pk").values_list("pk", flat=True)
