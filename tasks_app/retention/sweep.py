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

BATCH_ROWS = 2000


@dataclass
class Expired:
    """Rows that may go."""

    label: str
    rows: QuerySet[Any]
    # Given for runs whose steps go with them.
    owner_kind: str | None = None

    @property
    def count(self) -> int:
        return int(self._extent["count"])

    def delete(self) -> Iterator[int]:
        """Delete them, and yield the size of each batch once it is committed. It is safe to stop midway."""
        if not self.count:
            return
        # Each batch goes on where the last one ended, so no row that stays is read twice.
        remaining = bounded = self.rows.filter(pk__lte=self._extent["last"]).order_by("pk")
        while True:
            began = time.monotonic()
            with db.transaction():
                locked = remaining.select_for_update(skip_locked=True, no_key=True)
                if not (batch := list(locked.values_list("pk", flat=True)[:BATCH_ROWS])):
                    return
                deleted = self._delete(batch)
            yield deleted
            remaining = bounded.filter(pk__gt=batch[-1])
            if connection.vendor == "sqlite":
                time.sleep(time.monotonic() - began)  # Other writers poll for its one lock, and would starve.

    def _delete(self, batch: list[Any]) -> int:
        # The rule is applied again, to see whatever was committed just before the locks were taken.
        doomed = self.rows.filter(pk__in=batch)
        if self.owner_kind:
            TaskRun.objects.filter(owner_kind=self.owner_kind, owner_id__in=doomed.values("pk")).delete()
        _, by_model = doomed.only("pk").delete()
        return by_model.get(self.rows.model._meta.label, 0)

    @cached_property
    def _extent(self) -> dict[str, Any]:
        return self.rows.aggregate(count=Count("*"), last=Max("pk"))
