"""The broker's SQL. Each change is one statement, so nothing here needs a transaction or a session.

A message that has to be acknowledged stays in its table under a lease. If its consumer dies, the lease runs
out and another takes it. The bindings of a temporary queue have a lease too.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app import conf
from tasks_app.broker import access
from tasks_app.broker.access import BINDINGS, MESSAGES
from tasks_app.engine import rings
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import PostgreSQL

CHANNEL = "belfry_messages"
SWEPT_ROWS = 5000


class Binding(NamedTuple):
    exchange: str
    routing_key: str
    pattern: str
    queue: str


class Taken(NamedTuple):
    id: int
    priority: int
    content: str
    deliveries: int


def lease_seconds() -> float:
    return conf.LOCK_TIMEOUT.value


def check() -> None:
    _query(f"SELECT 0 FROM {MESSAGES} LIMIT 0")


# Bindings


def bind(binding: Binding, *, is_temporary: bool) -> None:
    expiry = _from_now(lease_seconds() if is_temporary else None)
    _query(
        f"""
        INSERT INTO {BINDINGS} (exchange, routing_key, pattern, queue, expires_at)
        VALUES (%(exchange)s, %(routing_key)s, %(pattern)s, %(queue)s, {expiry})
        ON CONFLICT (exchange, routing_key, queue) DO UPDATE SET expires_at = excluded.expires_at
        WHERE {BINDINGS}.expires_at IS NOT NULL
        """,
        **binding._asdict(),
    )


def unbind(binding: Binding) -> None:
    matches = "exchange = %(exchange)s AND routing_key = %(routing_key)s AND queue = %(queue)s"
    _query(f"DELETE FROM {BINDINGS} WHERE {matches}", **binding._asdict())


def bindings(exchange: str) -> dict[Binding, bool]:
    """Return those of an exchange, each with whether it is temporary."""
    rows = _query(
        f"""
        SELECT routing_key, pattern, queue, expires_at IS NOT NULL FROM {BINDINGS}
        WHERE exchange = %(exchange)s AND (expires_at IS NULL OR expires_at > {db.dialect().now})
        """,
        exchange=exchange,
    )
    return {Binding(exchange, *row[:3]): bool(row[3]) for row in rows}


def delete_queue(queue: str) -> None:
    _script(
        [f"DELETE FROM {table} WHERE queue = %(queue)s" for table in (BINDINGS, MESSAGES)], {"queue": queue}
    )


# Messages


def put(lifetimes: Mapping[str, float | None], content: str, priority: int) -> None:
    """Add a message to each of these queues, in which it may wait for so many seconds or for ever."""
    names = _numbered(lifetimes)
    rows = [
        f"(%({key})s, {priority:d}, %(content)s, {_from_now(lifetimes[queue])})"
        for key, queue in names.items()
    ]
    insert = f"INSERT INTO {MESSAGES} (queue, priority, content, expires_at) VALUES {', '.join(rows)}"
    # A worker sends several events for each task, and should not wait for the disk each time.
    may_be_lost = None not in lifetimes.values() and isinstance(db.dialect(), PostgreSQL)
    statements = ["SET LOCAL synchronous_commit = off", insert] if may_be_lost else [insert]
    _script(statements, names | {"content": content}, then_ring=lifetimes)


def take(queue: str, limit: int, *, on_lease: bool) -> list[Taken]:
    """Return a queue's next messages. They are gone from it, or hidden in it until their lease runs out."""
    head = f"""
        WITH head AS MATERIALIZED (
            SELECT id FROM {MESSAGES} WHERE queue = %(queue)s AND {_is_available()}
            ORDER BY priority DESC, id LIMIT {limit:d} {db.dialect().skip_locked}
        )"""
    change = (
        f"UPDATE {MESSAGES} SET deliveries = deliveries + 1, leased_until = {_from_now(lease_seconds())}"
        if on_lease
        else f"DELETE FROM {MESSAGES}"
    )
    returning = f"RETURNING id, priority, content, deliveries + {0 if on_lease else 1}"
    rows = _query(f"{head} {change} WHERE id IN (SELECT id FROM head) {returning}", queue=queue)
    return sorted((Taken(*row) for row in rows), key=lambda taken: (-taken.priority, taken.id))


def renew(ids: Collection[int]) -> dict[int, int]:
    """Return how often each of these messages has been delivered, if it is still leased to anybody."""
    # One that its consumer has given back meanwhile has no lease, and must not get another.
    is_leased = f"id {db.among(ids)} AND leased_until IS NOT NULL"
    update = f"UPDATE {MESSAGES} SET leased_until = {_from_now(lease_seconds())} WHERE {is_leased}"
    return {row[0]: row[1] for row in _query(f"{update} RETURNING id, deliveries")}


def remove(message_id: int) -> None:
    _query(f"DELETE FROM {MESSAGES} WHERE id = {message_id:d}")


def give_back(queues_by_id: Mapping[int, str]) -> None:
    """The messages keep their places in their queues."""
    update = f"UPDATE {MESSAGES} SET leased_until = NULL WHERE id {db.among(queues_by_id)}"
    _script([update], {}, then_ring={*queues_by_id.values()})


def with_messages(queues: Collection[str]) -> list[str]:
    names = _numbered(queues)
    rows = _query(
        f"""
        WITH asked(name) AS (VALUES {", ".join(f"(%({key})s)" for key in names)})
        SELECT name FROM asked WHERE (
            SELECT id FROM {MESSAGES} WHERE queue = name AND {_is_available()}
            ORDER BY priority DESC, id LIMIT 1
        ) IS NOT NULL
        """,
        **names,
    )
    return [name for (name,) in rows]


def with_persistent_messages() -> list[str]:
    return sorted(
        name for (name,) in _query(f"SELECT DISTINCT queue FROM {MESSAGES} WHERE expires_at IS NULL")
    )


def size(queue: str) -> int:
    count: int = _query(
        f"SELECT count(*) FROM {MESSAGES} WHERE queue = %(queue)s AND {_is_available()}", queue=queue
    )[0][0]
    return count


def purge(queue: str) -> int:
    count = 0
    while removed := _remove_some(f"queue = %(queue)s AND {_is_available()}", queue=queue):
        count += removed
    return count


def sweep() -> None:
    """Remove what has expired, such as the queues of consumers that were killed."""
    is_expired = f"expires_at < {db.dialect().now}"
    _query(f"DELETE FROM {BINDINGS} WHERE {is_expired}")
    while _remove_some(f"{is_expired} AND {_is_available()}") == SWEPT_ROWS:
        pass


def _remove_some(condition: str, **parameters: Any) -> int:
    some = f"SELECT id FROM {MESSAGES} WHERE {condition} LIMIT {SWEPT_ROWS} {db.dialect().skip_locked}"
    return len(_query(f"DELETE FROM {MESSAGES} WHERE id IN ({some}) RETURNING id", **parameters))


def _is_available() -> str:
    return f"(leased_until IS NULL OR leased_until < {db.dialect().now})"


def _from_now(seconds: float | None) -> str:
    """By the database's clock, since those of the hosts may differ."""
    dialect = db.dialect()
    return "NULL" if seconds is None else dialect.moment(f"{dialect.seconds(dialect.now)} + {seconds:f}")


def _numbered(queues: Iterable[str]) -> dict[str, str]:
    return {f"queue{number}": queue for number, queue in enumerate(queues)}


def _query(statement: str, /, **parameters: Any) -> list[db.Row]:
    return _script([statement], parameters)


def _script(
    statements: Sequence[str], parameters: Mapping[str, Any], then_ring: Iterable[str] = ()
) -> list[db.Row]:
    def action(connection: BaseDatabaseWrapper) -> list[db.Row]:
        rows = db.script_on(connection, statements, parameters)
        rings.Ring(connection, CHANNEL, tuple(then_ring))()
        return rows

    return access.run(action)
