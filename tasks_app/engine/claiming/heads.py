"""Reading the head of a queue: the highest priority first, then the lowest virtual time, then the oldest."""

import time
from collections.abc import Iterable

from tasks_app.engine.database import db, dead_rows
from tasks_app.engine.database.db import Pipeline
from tasks_app.engine.database.dialects import QUEUES, READY_ORDER, TASKS
from tasks_app.engine.gate.overrides import CurrentRules
from tasks_app.engine.gate.rules import DueTask

LOOK_FOR_FAIR_SECONDS = 0.1
MIN_ROWS_TO_READ = 8
FULL_SCAN = ("",)


class Head:
    """One claimer's view of one queue. With a type, it sees only tasks of that."""

    def __init__(self, queue: str, only_type: str | None, rules: CurrentRules) -> None:
        self.queue = queue
        # Without them, it takes none of those calls, and does not search behind one at the head.
        self.with_celery_calls = True
        self._rules = rules
        self.parameters = {"queue": queue, "type": only_type}
        self._ready = f"FROM {TASKS} WHERE queue = %(queue)s AND lock_token IS NULL AND NOT parked"
        if only_type:
            self._ready += " AND type = %(type)s"
        self._floor = dead_rows.ready.setdefault(queue, dead_rows.ReadyFloor())
        self._plain_went_last = self._found_some = False
        self._last_priority = 0
        self._no_fair_until = 0.0

    @property
    def full_scans(self) -> dead_rows.FullScans:
        return self._floor.full_scans

    def selection(self, columns: str, rows_to_read: int, condition: str = "") -> str:
        """The statement that locks the first `rows_to_read` ready rows. It takes `parameters`."""
        if not self.with_celery_calls:
            foremost = f"SELECT external_id {self._ready} ORDER BY {READY_ORDER} LIMIT 1"
            condition += f" AND external_id IS NULL AND ({foremost}) IS NULL"
        return f"""SELECT {columns} {self._ready} {condition}
                     AND NOT EXISTS (SELECT 1 FROM {QUEUES} WHERE name = %(queue)s AND is_paused)
                   ORDER BY {READY_ORDER} LIMIT {rows_to_read} {db.dialect().skip_locked}"""

    def read(self, rows_to_read: int, pipeline: Pipeline) -> tuple[list[db.Row], bool]:
        """Lock up to `rows_to_read` rows. Return them, and whether more may be ready."""
        # Tasks that are not fair have virtual time 0. They get every second claim, so no others starve.
        if self._plain_went_last and time.monotonic() >= self._no_fair_until:
            self._plain_went_last = False
            higher, fair = f"> {self._last_priority}", f"= {self._last_priority} AND virtual_time > 0"
            if rows := self._select(
                [f"AND priority {higher}", f"AND priority {fair}"], rows_to_read, pipeline
            ):
                return rows[:rows_to_read], True
            self._no_fair_until = time.monotonic() + LOOK_FOR_FAIR_SECONDS
        rows = self._read_in_order(rows_to_read, pipeline)
        self._found_some = bool(rows)
        if rows:
            first = DueTask(*rows[0])
            self._floor.move_to(first.priority, first.virtual_time, first.id)
            self._plain_went_last, self._last_priority = (
                len(rows) > 1 and not first.virtual_time,
                first.priority,
            )
        return rows, len(rows) == rows_to_read

    def _read_in_order(self, rows_to_read: int, pipeline: Pipeline) -> list[db.Row]:
        scans = self.full_scans
        # A full scan is slow now. A process that was idle leaves it until it has started the new task.
        if scans.are_slow and not (scans.is_due and self._found_some):
            rows = self._select(self._floor.ranges(), rows_to_read, pipeline)
            if rows or not scans.is_due:
                return rows[:rows_to_read]
        return scans.query(lambda: self._select(FULL_SCAN, rows_to_read, pipeline))

    def _select(self, conditions: Iterable[str], rows_to_read: int, pipeline: Pipeline) -> list[db.Row]:
        statements = [self.selection(DueTask.columns(), rows_to_read, condition) for condition in conditions]
        if conditions == FULL_SCAN and rows_to_read == MIN_ROWS_TO_READ:
            statements = [*map(db.Preparable, statements)]
        return self._rules.read_with(pipeline.followed_by(*statements), **self.parameters)
