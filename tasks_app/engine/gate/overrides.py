"""Changing a limit for all workers while they run. They follow within `FRESH_SECONDS`."""

import time

from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import OVERRIDES
from tasks_app.engine.gate import declarations
from tasks_app.engine.gate.rules import Rulebook, pace_name, pause_name
from tasks_app.models import LimitOverride

FRESH_SECONDS = 0.5


class CurrentRules:
    """Keeps a rulebook up to date, with no round trip of its own."""

    def __init__(self) -> None:
        self.book = Rulebook({})
        self._stale_at = 0.0

    def read_with(self, statements: db.Statements, /, **parameters: object) -> list[db.Row]:
        """Like `db.script`, for statements that read tasks."""
        if time.monotonic() < self._stale_at:
            return db.script(statements, **parameters)
        rules = f"""SELECT name, size, NULL FROM {OVERRIDES}
                    UNION ALL SELECT type, NULL, limits FROM ({declarations.reading()}) AS declared"""
        rows = db.script((*statements, db.Preparable(rules)), **parameters)
        sizes, published = {}, {}
        while rows and len(rows[-1]) == 3:
            name, size, limits = rows.pop()
            if limits is None:
                sizes[name] = size
            else:
                published[name] = limits
        self.book, self._stale_at = Rulebook(sizes, published), time.monotonic() + FRESH_SECONDS
        return rows


def set_size(name: str, size: float | None) -> None:
    """Give the limit of that name another size, or with None the one that its tasks were given."""
    if size is None:
        LimitOverride.objects.filter(name=name).delete()
    else:
        LimitOverride.objects.update_or_create(name=name, defaults={"size": size})


def set_pace(task_type: str, seconds: float | None) -> None:
    """Keep a type's starts that far apart. 0 lifts its pace, and None brings back what it declares."""
    set_size(pace_name(task_type), seconds)


def set_paused(task_type: str, is_paused: bool) -> None:
    """Start no task of a type, in any queue, or let them go on. Those that are claimed finish."""
    set_size(pause_name(task_type), 0 if is_paused else None)


def paused_types() -> list[str]:
    names = LimitOverride.objects.filter(name__endswith=pause_name("")).values_list("name", flat=True)
    return sorted(name.removesuffix(pause_name("")) for name in names)
