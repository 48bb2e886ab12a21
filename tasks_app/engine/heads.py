"""Reading the head of a queue: the highest priority first, then the lowest virtual time, then the oldest."""

import time
from collections.abc import Iterable

from tasks_app.engine import db, dead_rows
from tasks_app.engine.dialects import QUEUES, READY_ORDER, TASKS
from tasks_app.engine.gate.overrides import CurrentRules
from tasks_app.engine.gate.rules import Due

LOOK_FOR_FAIR_SECONDS = 0.1
SMALLEST_LOOK = 8
WHOLE = ("",)


class Head:
    """One claimer's view of one queue. With a type, it sees only tasks of that."""

    def __init__(self, queue: str, only_type: str | None, rules: CurrentRules) -> None:
        self._rules = rules
        self._parameters = {"queue": queue, "type": only_type}
        self._ready = f"FROM {TASKS} WHERE queue = %(queue)s AND lock_token IS NULL AND NOT parked"
        if only_type:
            self._ready += " AND type = %(type)s"
        self._floor = dead_rows.ready.setdefault(queue, dead_rows.ReadyFloor())
        self._plain_went_last = self._found_some = False
        self._last_priority, self._allowed = 0, ""
        self._no_fair_until = 0.0

    def read(self, look: int, begin: db.Statements, *, with_celery_calls: bool) -> tuple[list[db.Row], bool]:
        """Lock up to `look` rows. Return them, and whether more may be ready.

        Unless it is `with_celery_calls`, it takes none of those, and does not search behind one at the head.
        """
        foremost = f"SELECT external_id {self._ready} ORDER BY {READY_ORDER} LIMIT 1"
        self._allowed = "" if with_celery_calls else f"AND external_id IS NULL AND ({foremost}) IS NULL"
        # Tasks that are not fair have virtual time 0. They get every second claim, so no others starve.
        if self._plain_went_last and time.monotonic() >= self._no_fair_until:
            self._plain_went_last = False
            higher, fair = f"> {self._last_priority}", f"= {self._last_priority} AND virtual_time > 0"
            if rows := self._select([f"AND priority {higher}", f"AND priority {fair}"], look, begin):
                return rows[:look], True
            begin, self._no_fair_until = (), time.monotonic() + LOOK_FOR_FAIR_SECONDS
        rows = self._read_in_order(look, begin)
        self._found_some = bool(rows)
        if rows:
            first = Due(*rows[0])
            self._floor.move_to(first.priority, first.virtual_time, first.id)
            self._plain_went_last, self._last_priority = (
                len(rows) > 1 and not first.virtual_time,
                first.priority,
            )
        return rows, len(rows) == look

    def _read_in_order(self, look: int, begin: db.Statements) -> list[db.Row]:
        whole = self._floor.whole_reads
        # A task that has rung for an idle process is not kept waiting by a whole read.
        if whole.are_slow and not (whole.is_time and self._found_some):
            rows = self._select(self._floor.ranges(), look, begin)
            if rows or not whole.is_time:
                return rows[:look]
            begin = ()
        return whole.query(lambda: self._select(WHOLE, look, begin))

    def _select(self, conditions: Iterable[str], look: int, begin: db.Statements) -> list[db.Row]:
        statements = [
            f"""SELECT {Due.columns()} {self._ready} {self._allowed} {condition}
                  AND NOT EXISTS (SELECT 1 FROM {QUEUES} WHERE name = %(queue)s AND is_paused)
                ORDER BY {READY_ORDER} LIMIT {look} {db.dialect().skip_locked}"""
            for condition in conditions
        ]
        if conditions == WHOLE and look == SMALLEST_LOOK:
            statements = [*map(db.Recurring, statements)]
        return self._rules.read_with((*begin, *statements), **self._parameters)
