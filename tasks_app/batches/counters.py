"""Counting the members of a set of tasks until the last has ended, on any number of workers.

A counter is the sum of several rows, its shares, so that no transaction waits for another. New members add a
share, and an ending changes one that nobody has locked. Suppose that workers A and B settle the last two
members at once. Neither sees the other's change, so within its transaction each would find one member
pending, and the set would never end. So each looks after its commit, and the later one finds none. Upkeep
looks too, in case that process dies first. A key is "kind:anything", and its kind says which handler hears of
the end.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from django.db import Error, transaction
from django.db.models import Sum

from tasks_app.engine import duties
from tasks_app.engine.database import bulk, db, db_errors
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.models import ArmedCounter, CounterShare

# It returns whether the counter is done with. If not, it is offered the key again.
Handler = Callable[[str], bool]

SWEEP_SECONDS = 2.0
MOST_SHARES = 32

logger = logging.getLogger("belfry")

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

    @property
    def trouble(self) -> str:
        """Such as "2 failed, 1 cancelled", or nothing."""
        counts = {"failed": self.failed, "cancelled": self.cancelled}
        return ", ".join(f"{count:,} {how}" for how, count in counts.items() if count)


def on_end(kind: str) -> Callable[[Handler], Handler]:
    """Register what gets each key of this kind with nothing pending, in the transaction that ends it."""

    def register(handler: Handler) -> Handler:
        _handlers[kind] = handler
        return handler

    return register


def add(key: str, change: Counts) -> None:
    """Change a counter, in the transaction that stores its members or settles them."""
    values = change._asdict()
    # One transaction may add members one by one, and each change of a row would make the next slower.
    changed = change.pending < 0 and db.query(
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


def counts(keys: Sequence[str]) -> list[Counts]:
    shares = CounterShare.objects.filter(key__in=keys)
    sums = shares.values_list("key").annotate(*[Sum(name) for name in Counts._fields])
    found = {key: Counts(*map(int, numbers)) for key, *numbers in sums}
    return [found.get(key, Counts()) for key in keys]


def forget(keys: Collection[str]) -> None:
    ArmedCounter.objects.filter(key__in=keys).delete()
    CounterShare.objects.filter(key__in=keys).delete()


def end_finished(key: str | None = None) -> int:
    """End the armed counter with this key, or every one, if nothing of it is pending. Return how many."""
    pending = "coalesce(sum(members - succeeded - failed - cancelled), 0)"
    statement = f"""SELECT armed.key, {pending}, count(*) FROM {_ARMED} AS armed
                    LEFT JOIN {_SHARES} AS share ON share.key = armed.key
                    {"WHERE armed.key = %(key)s" if key else ""} GROUP BY armed.key
                    HAVING {pending} <= 0 OR count(*) > {MOST_SHARES}"""
    ended = 0
    for found, left, shares in db.query(statement, key=key):
        try:
            with db.transaction():
                if shares > MOST_SHARES:
                    _merge_shares(found)
                ended += left <= 0 and _end(found)
        except Exception as error:  # It is tried again, and must not keep the others from ending.
            if db_errors.is_transient(error):
                raise
            logger.exception("Cannot end %s yet.", found)
    return ended


@duties.every(SWEEP_SECONDS, if_any=[ArmedCounter.objects.all()])
def _sweep() -> None:
    end_finished()


def _end(key: str) -> bool:
    armed = ArmedCounter.objects.filter(key=key)
    if armed.select_for_update(skip_locked=True).first() and _handlers[key.partition(":")[0]](key):
        armed.delete()
        return True
    return False


def _merge_shares(key: str) -> None:
    free = f"SELECT id FROM {_SHARES} WHERE key = %(key)s {db.dialect().skip_locked}"
    removal = f"DELETE FROM {_SHARES} WHERE id IN ({free}) RETURNING {', '.join(Counts._fields)}"
    if shares := db.query(removal, key=key):
        total = Counts(*map(sum, zip(*shares, strict=True)))
        bulk.insert_rows(CounterShare, [{"key": key, **total._asdict()}])


def _look_after_commit(key: str) -> None:
    transaction.on_commit(partial(_look, key))


def _look(key: str) -> None:
    if db.in_transaction():  # A test, which only pretends to commit.
        end_finished(key)
        return
    with engine_connection_as_default():
        try:
            end_finished(key)
        except Error as error:
            if not db_errors.is_transient(error):
                raise
            logger.warning("Cannot end %s now. Upkeep will try again. (%s)", key, error)
            db.disconnect()
