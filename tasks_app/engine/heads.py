"""Reading the head of a queue: the highest priority first, and in it the lowest turn and then the oldest."""

import time

from tasks_app.engine import db
from tasks_app.engine.dialects import IN_TURN, QUEUES, TASKS
from tasks_app.engine.gate.overrides import CurrentRules
from tasks_app.engine.gate.rules import Due

LOOK_FOR_FAIR_SECONDS = 0.1


class Head:
    """One claimer's view of one queue. With a type, it sees only tasks of that."""

    def __init__(self, queue: str, only_type: str | None, rules: CurrentRules) -> None:
        self._rules = rules
        self._parameters = {"queue": queue, "type": only_type}
        self._ready = f"FROM {TASKS} WHERE queue = %(queue)s AND lock_token IS NULL AND NOT parked"
        if only_type:
            self._ready += " AND type = %(type)s"
        self._plain_went_last = False
        self._no_fair_until = 0.0

    def read(self, look: int, begin: db.Statements, *, with_calls: bool) -> tuple[list[db.Row], bool]:
        """Lock up to `look` rows. Return them, and whether more may be ready.

        A claimer that is not `with_calls` takes none of Celery's, and does not search behind one at the head.
        """
        first = f"SELECT external_id {self._ready} ORDER BY {IN_TURN} LIMIT 1"
        allowed = "" if with_calls else f"AND external_id IS NULL AND ({first}) IS NULL"
        # Tasks that are not fair have turn 0. So that they starve no others, they get every second claim.
        if self._plain_went_last and time.monotonic() >= self._no_fair_until:
            self._plain_went_last = False
            highest = f"SELECT priority {self._ready} ORDER BY {IN_TURN} LIMIT 1"
            if rows := self._select(f"{allowed} AND priority = ({highest}) AND turn > 0", look, begin):
                return rows, True
            begin, self._no_fair_until = (), time.monotonic() + LOOK_FOR_FAIR_SECONDS
        rows = self._select(allowed, look, begin)
        self._plain_went_last = len(rows) > 1 and not Due(*rows[0]).turn
        return rows, len(rows) == look

    def _select(self, condition: str, look: int, begin: db.Statements) -> list[db.Row]:
        statement = f"""
            SELECT {Due.columns()} {self._ready} {condition}
              AND NOT EXISTS (SELECT 1 FROM {QUEUES} WHERE name = %(queue)s AND is_paused)
            ORDER BY {IN_TURN} LIMIT {look} {db.dialect().skip_locked}"""
        return self._rules.read_with((*begin, statement), **self._parameters)
