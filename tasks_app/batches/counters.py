"""Counting the members of a set of tasks until the last has ended, on any number of workers.

A counter is the sum of its shares. A transaction changes a share that nobody holds, or else adds one, so
none waits for another. Two that end the last members cannot see each other, so the end is looked for after
each commit, and by a duty in case that process dies.

A key is "kind:anything". Its kind says which handler hears of the end.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from django.db import transaction

from tasks_app.engine import bulk, db, hooks
from tasks_app.engine.connection import own_connection
from tasks_app.models import ArmedCounter, CounterShare

Handler = Callable[[list[str]], None]

SWEEP_SECONDS = 2.0

_SHARES, _ARMED = CounterShare._meta.db_table, ArmedCounter._meta.db_table
_handlers: dict[str, Handler] = {}


class Counts(NamedTuple):
    members: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0

    @property
    def pending(self) -> int:
        return self.members - self.succeeded - self.failed - self.cancelled


def on_end(kind: str) -> Callable[[Handler], Handler]:
    """Register what gets the keys of this kind that end: each once, in the transaction that ends it."""

    def register(handler: Handler) -> Handler:
        _handlers[kind] = handler
        return handler

    return register


def add(key: str, change: Counts) -> None:
    """Change a counter, in the transaction that stores its members or settles them."""
    values = change._asdict()
    changed = db.query(
        f"""UPDATE {_SHARES} SET {", ".join(f"{name} = {name} + %({name})s" for name in values)}
            WHERE id = (SELECT id FROM {_SHARES} WHERE key = %(key)s LIMIT 1 {db.dialect().skip_locked})
            RETURNING id""",
        key=key,
        **values,
    )
    if not changed:
        bulk.insert_rows(CounterShare, [{"key": key, **values}])
    if change.pending < 0:
        _look_after_commit(key)


def arm(key: str) -> None:
    """Let a counter end once nothing is pending. Until then, members may still add more."""
    db.query(f"INSERT INTO {_ARMED} (key) VALUES (%(key)s) ON CONFLICT DO NOTHING", key=key)
    _look_after_commit(key)


def counts(key: str) -> Counts:
    sums = ", ".join(f"coalesce(sum({name}), 0)" for name in Counts._fields)
    return Counts(*map(int, db.query(f"SELECT {sums} FROM {_SHARES} WHERE key = %(key)s", key=key)[0]))


def forget(keys: Collection[str]) -> None:
    ArmedCounter.objects.filter(key__in=keys).delete()
    CounterShare.objects.filter(key__in=keys).delete()


def end_finished(key: str | None = None) -> None:
    """End the armed counter with this key, or every one, if nothing of it is pending."""
    finished = f"""
        SELECT key FROM {_ARMED} AS armed WHERE {"key = %(key)s AND" if key else ""} 0 >= (
            SELECT coalesce(sum(members - succeeded - failed - cancelled), 0)
            FROM {_SHARES} WHERE key = armed.key
        )"""
    if not db.query(f"{finished} LIMIT 1", key=key):
        return
    with db.transaction():
        ending = f"DELETE FROM {_ARMED} WHERE key IN ({finished} {db.dialect().skip_locked}) RETURNING key"
        by_kind = defaultdict(list)
        for (ended,) in db.query(ending, key=key):
            by_kind[ended.partition(":")[0]].append(ended)
        for kind, keys in by_kind.items():
            _handlers[kind](keys)


hooks.every(SWEEP_SECONDS)(end_finished)


def _look_after_commit(key: str) -> None:
    transaction.on_commit(partial(_look, key), robust=True)


def _look(key: str) -> None:
    if db.in_transaction():  # A test, which only pretends to commit.
        end_finished(key)
        return
    with own_connection():
        end_finished(key)
