"""Deleting any number of rows with flat memory and short transactions."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.db import connection
from django.db.models import Count, Max, QuerySet

from tasks_app.engine import db
from tasks_app.models import TaskRun

BATCH_ROWS = 5000

# The rows, and the last of their keys.
Batch = tuple[QuerySet[Any], Any]


@dataclass
class Expired:
    """Rows that may go."""

    label: str
    rows: QuerySet[Any]
    # Given for runs whose steps go with them.
    owner_kind: str | None = None
    # Whether a row can come into use again, as a run does that is resumed. Such rows are locked first.
    may_revive: bool = False

    @property
    def count(self) -> int:
        return int(self._extent["count"])

    def delete(self) -> Iterator[int]:
        """Delete them, and yield the size of each batch once it is committed. It is safe to stop midway."""
        if not self.count:
            return
        # Each batch goes on where the last one ended, so no row that stays is read twice.
        remaining, last = self.rows, None
        next_batch = self._locked_batch if self.may_revive else self._range_of_keys
        while last != self._extent["last"]:
            began = time.monotonic()
            with db.transaction():
                batch, last = next_batch(remaining)
                deleted = self._delete(batch)
            yield deleted
            remaining = self.rows.filter(pk__gt=last)
            if connection.vendor == "sqlite":
                time.sleep(time.monotonic() - began)  # Other writers poll for its one lock, and would starve.

    def _range_of_keys(self, remaining: QuerySet[Any]) -> Batch:
        last = self._keys(remaining)[BATCH_ROWS - 1 :].first() or self._extent["last"]
        return remaining.filter(pk__lte=last), last

    def _locked_batch(self, remaining: QuerySet[Any]) -> Batch:
        keys = list(self._keys(remaining.select_for_update(skip_locked=True, no_key=True))[:BATCH_ROWS])
        # The rule is applied again, to see whatever was committed just before the locks were taken.
        return self.rows.filter(pk__in=db.listed(keys)), keys[-1] if keys else self._extent["last"]

    def _keys(self, remaining: QuerySet[Any]) -> QuerySet[Any, Any]:
        return remaining.filter(pk__lte=self._extent["last"]).order_by("pk").values_list("pk", flat=True)

    def _delete(self, batch: QuerySet[Any]) -> int:
        if self.owner_kind:
            TaskRun.objects.filter(owner_kind=self.owner_kind, owner_id__in=batch.values("pk")).delete()
        _, by_model = batch.only("pk").delete()
        return by_model.get(self.rows.model._meta.label, 0)

    @cached_property
    def _extent(self) -> dict[str, Any]:
        return self.rows.aggregate(count=Count("*"), last=Max("pk"))
