"""Removing the records whose own `keep_until` has passed. Workers do it every few seconds."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from django.db import Error
from django.db.models import Q, QuerySet

from tasks_app.engine import duties
from tasks_app.engine.database import chunked, db, vacuum
from tasks_app.engine.database.dialects import RUNS
from tasks_app.models import JobRun, TaskRun, WorkflowRun
from tasks_app.retention import needs, removal, rules

LOOK_SECONDS = 5
# Records that were still needed at their time get another look after a pause, which grows with their number.
SHORTEST_PAUSE_SECONDS = 30
PAUSE_SECONDS_PER_RECORD = 0.001


@dataclass
class PastKeep:
    """The counterpart of `Expired` for rows that have a time of their own. It follows the index of that."""

    label: str
    rows: QuerySet[Any]
    free: Callable[[], QuerySet[Any]]
    remove: Callable[[Sequence[int]], list[int]]
    spared: int = 0  # By `delete`.

    @property
    def count(self) -> int:
        return sum(len(removal.among(self.free, ids)) for ids in self._chunks())

    def delete(self) -> Iterator[int]:
        for ids in self._chunks():
            removed = len(self.remove(ids))
            self.spared += len(ids) - removed
            yield removed

    def _chunks(self) -> Iterator[list[int]]:
        rest, size = self.rows, removal.CHUNK_ROWS
        while True:
            try:
                with db.transaction(on_indexes=True):
                    found = [*rest.order_by("keep_until", "pk").values_list("keep_until", "pk")[:size]]
            except Error as error:
                size = chunked.smaller_size(size, error)
                continue
            if found:
                yield [pk for _, pk in found]
            if len(found) < size:
                return
            moment, last = found[-1]
            rest = self.rows.filter(keep_until__gte=moment).exclude(keep_until=moment, pk__lte=last)


def past_keep(now: datetime, since: datetime | None = None) -> list[PastKeep]:
    """Runs come first, since their steps go with them."""
    due = Q(keep_until__lte=now) & (Q(keep_until__gt=since) if since else Q())
    steps = ~needs.has_keep(Q(keep_until__gt=now))
    failures = rules.kept_failures(now)
    return [
        PastKeep(
            "contents of job runs past their keep",
            JobRun.objects.filter(due),
            needs.free_job_runs,
            partial(removal.empty_job_runs, steps=steps),
        ),
        PastKeep(
            "contents of workflow runs past their keep",
            WorkflowRun.objects.filter(due),
            needs.free_workflow_runs,
            partial(removal.empty_workflow_runs, steps=steps),
        ),
        PastKeep(
            "tasks past their keep",
            TaskRun.objects.filter(due),
            partial(needs.free_tasks, failures),
            partial(removal.delete_tasks, kept_failures=failures),
        ),
    ]


class Sweeper:
    """Most looks go on where the last one ended, so as not to read again all the records that must stay."""

    def __init__(self) -> None:
        self.reached: datetime | None = None
        self.start_over_at = 0.0
        self.has_removed = threading.Event()

    def sweep(self) -> None:
        if not _any_is_due():
            return
        since = self.reached if time.monotonic() < self.start_over_at else None
        kinds = past_keep(now := db.now(), since)
        for kind in kinds:
            for count in kind.delete():
                if count:
                    self.has_removed.set()
        self.reached = now
        if since is None:
            pause = SHORTEST_PAUSE_SECONDS + PAUSE_SECONDS_PER_RECORD * sum(kind.spared for kind in kinds)
            self.start_over_at = time.monotonic() + pause

    def vacuum(self) -> None:
        """Autovacuum comes once a minute at best. Until it has, no new run can use the room."""
        if self.has_removed.is_set():
            self.has_removed.clear()
            vacuum.vacuum_littered([RUNS])


def _any_is_due() -> bool:
    """This is all that `keep` costs a project that does not use it.

    With `if_any`, PostgreSQL would read the whole history for as long as it has no statistics on the column.
    """
    firsts = (
        f"(SELECT keep_until FROM {model._meta.db_table} WHERE keep_until IS NOT NULL ORDER BY 1 LIMIT 1)"
        for model in (JobRun, WorkflowRun, TaskRun)
    )
    return any(db.probe("SELECT " + ", ".join(f"{first} <= {db.dialect().now}" for first in firsts))[0])


sweeper = Sweeper()
duties.every(LOOK_SECONDS)(sweeper.sweep)
duties.every(LOOK_SECONDS)(sweeper.vacuum)
