"""How much of some keys is taken. Running tasks are counted afresh each time, so nothing can drift."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

from tasks_app.engine.database import db, dead_rows
from tasks_app.engine.database.dialects import ABSORBED, BUCKETS, FUTURE, RUNS, TASKS
from tasks_app.engine.gate.rates import MICROSECONDS, PACE_LEAD_SECONDS
from tasks_app.engine.gate.rules import Entry, Kind, Rule
from tasks_app.engine.tasks import keys

MAX_UNMOVED = 1000  # Of one `ordered` key's calls that are due and still in the future table.


class Duplicates(NamedTuple):
    """The calls of one `unique` key. Those that have not started are described by the newest."""

    retrying: int | None
    oldest: int | None
    newest: int | None
    due: float
    options: str
    keys: str
    leader: int | None  # The task that has absorbed the newest.


class Usage:
    """Read under the keys' locks, this holds until the commit: others can only give places up."""

    def __init__(self) -> None:
        self.now = self.clock_offset = self.round_trip = self._first_claimed = 0.0
        self.locks: set[int] = set()
        self.places: defaultdict[int, set[int]] = defaultdict(set)
        self.starts: Counter[int] = Counter()
        self.first_end: dict[int, float] = {}
        self.last_end: dict[int, float] = {}
        self.next_in_order: dict[int, int] = {}
        self.duplicates: dict[int, Duplicates] = {}
        self.ended_by: dict[int, int] = {}  # For an absorbed call, the run that has ended it.
        self.with_parked: set[int] = set()

    @classmethod
    def of(cls, entries: Iterable[Entry], locks: Sequence[int] = (), queue: str | None = None) -> "Usage":
        """Take the locks that are free, and then read. With a queue, also see who is parked in it."""
        by_kind: defaultdict[Kind, set[int]] = defaultdict(set)
        types, unique_calls, of_newcomers, any_shared = set(), [], set(), False
        for task, _, bound in entries:
            types.add(task.type)
            for rule, key in bound:
                by_kind[rule.kind].add(key)
                any_shared |= rule.is_shared
                if rule.kind is Kind.UNIQUE:
                    unique_calls.append(task.id)
                if task.parked_on is None:
                    of_newcomers.add(key)
        sql = db.dialect()
        parameters = {f"type{number}": name for number, name in enumerate(types)}
        of_types = f"type IN ({', '.join(f'%({name})s' for name in parameters)})"
        # Each statement has a newer snapshot, and a running task may be settled between two of them. So the
        # running tasks are read first, and retries and final runs after them. In the other order we could
        # miss a task both times, and let the next under its key start while it waits for a retry.
        statements = [f"SELECT 'lock', value FROM {sql.free_locks(sorted(locks))}"] if locks else []
        counts = []
        if by_kind.keys() & {Kind.CONCURRENCY, Kind.ORDER, Kind.UNIQUE}:
            counts.append(("'keys', keys", f"keys IS NOT NULL AND {'true' if any_shared else of_types}"))
        if Kind.MAX_RUNNING in by_kind:
            counts.append(("'names', type, name", of_types))
        covered = [columns for columns, _ in counts]
        floor = dead_rows.running
        since = floor.since([*product(covered, locks)]) if locks else floor.latest_of_any()
        statements += [_running(columns, condition, since) for columns, condition in counts]
        if Kind.ORDER in by_kind:
            statements.append(f"SELECT 'order', k, {next_in_order()} FROM {_each(by_kind[Kind.ORDER])}")
        if unique_calls:
            statements += _duplicates(by_kind[Kind.UNIQUE]), _ended(unique_calls)
        if timed := by_kind[Kind.RATE] | by_kind[Kind.PACE]:
            statements.append(_starts(timed))
        if queue is not None and of_newcomers:
            statements.append(_parked(of_newcomers))
        usage, asked = cls(), time.monotonic()
        # For a busy key they are the same each time. A queue's claim has told the planner to use indexes.
        recurring = tuple(map(db.Preparable, (f"SELECT 'now', {sql.seconds(sql.now)}", *statements)))
        rows = db.probe(*(recurring if queue else sql.by_index(*recurring)), queue=queue, **parameters)
        usage._read(rows)
        usage.clock_offset, usage.round_trip = usage.now - asked, time.monotonic() - asked
        if counts and usage.locks:
            floor.note([*product(covered, usage.locks)], usage._first_claimed, usage.round_trip)
        return usage

    def _read(self, rows: list[db.Row]) -> None:
        for row in rows:
            match row:
                case "keys", stored, place, claimed_at:
                    self._first_claimed = min(self._first_claimed, claimed_at or 0)
                    for key in keys.decode(stored):
                        self.places[key].add(place)
                case "starts", key, starts, first_end, last_end:
                    self.starts[key] = int(starts)
                    self.first_end[key], self.last_end[key] = (
                        first_end / MICROSECONDS,
                        last_end / MICROSECONDS,
                    )
                case "order", key, task_id:
                    self.next_in_order[key] = task_id
                case "names", task_type, name, place, claimed_at:
                    self._first_claimed = min(self._first_claimed, claimed_at or 0)
                    for counted in {name, None}:  # Under no name stand all of the type.
                        self.places[keys.running_key(task_type, counted)].add(place)
                case "parked", key:
                    self.with_parked.add(key)
                case "lock", lock:
                    self.locks.add(lock)
                case "duplicates", key, *duplicates:
                    self.duplicates[key] = Duplicates(*duplicates)
                case "ended", task_id, run_id:
                    self.ended_by[task_id] = run_id
                case "now", now:
                    self.now = self._first_claimed = now

    def room(self, entry: Entry, rule: Rule, key: int, place: int = 0) -> int:
        """How many tasks like this one the key lets start now. `place` is the one that it would take."""
        if rule.kind is Kind.RATE:
            return rule.size - self.starts[key]
        if rule.kind is Kind.PACE:
            spare = self.now + PACE_LEAD_SECONDS - self.next_start(key)
            return 1 + int(spare / rule.seconds) if spare >= 0 else 0
        taken = self.places.get(key, ())
        if rule.kind is Kind.ORDER:
            return int(not taken and self.next_in_order[key] == entry.task.id)
        if rule.kind is Kind.UNIQUE:
            is_free = not taken and self.duplicates[key].retrying in (None, entry.task.id)
            return int(is_free and not self.opens_at(entry, rule, key))
        return rule.size - len(taken) + (place in taken)

    def opens_at(self, entry: Entry, rule: Rule, key: int) -> float | None:
        """When time alone will next make room, if it is time that the task waits for."""
        if rule.kind is Kind.RATE:
            return self.first_end.get(key)
        if rule.kind is Kind.PACE:
            return self.next_start(key) - PACE_LEAD_SECONDS
        if (
            rule.kind is Kind.UNIQUE
            and rule.seconds
            and (duplicates := self.duplicates[key]).retrying != entry.task.id
        ):
            quiet = (duplicates.due or 0) + rule.seconds
            if longest := entry.terms.options.max_debounce:
                quiet = min(quiet, (entry.task.due or 0) + longest)
            return quiet if quiet > self.now else None
        return None

    def next_start(self, key: int) -> float:
        return max(self.last_end.get(key, 0), self.now)


def _running(columns: str, condition: str, since: float) -> str:
    """Tasks that one process runs in sequence take one place between them."""
    sql = db.dialect()
    recent = f"AND lock_time >= {sql.moment(str(since))}" if since else ""
    return f"""SELECT {columns}, CASE WHEN in_sequence THEN lock_token ELSE id END, {sql.seconds("lock_time")}
               FROM {TASKS} WHERE lock_token IS NOT NULL AND {condition} {recent}"""


def _each(wanted: set[int]) -> str:
    return db.dialect().number_rows("k", [(key,) for key in wanted])


def _retrying(column: str) -> str:
    """A task that has started keeps its key until it ends, whichever table it is in."""
    looks = (
        f"(SELECT id FROM {table} WHERE {column} = k AND is_retry >= true ORDER BY is_retry LIMIT 1)"
        for table in (TASKS, FUTURE)
    )
    return f"coalesce({', '.join(looks)})"


def _unstarted(column: str, way: str = "") -> str:
    # With `is_retry = false`, the planner might walk the primary key instead.
    return f"""(SELECT id FROM {TASKS} WHERE {column} = k AND is_retry <= false
                ORDER BY is_retry {way}, id {way} LIMIT 1)"""


def next_in_order() -> str:
    """An expression for the id of the task whose turn it is under the `ordered` key `k`.

    With too many unmoved calls to find the first, it gives 0, and none starts until they are moved.
    """
    unmoved = f"""SELECT id FROM {FUTURE}
                  WHERE order_key = k AND (is_retry, execution_time) <= (false, {db.dialect().now})
                  ORDER BY is_retry, execution_time LIMIT {MAX_UNMOVED}"""
    firsts = f"""SELECT {_unstarted("order_key")} AS id UNION ALL
                 SELECT CASE WHEN count(*) < {MAX_UNMOVED} THEN min(id) ELSE 0 END
                 FROM ({unmoved}) AS unmoved"""
    return f"coalesce({_retrying('order_key')}, (SELECT min(id) FROM ({firsts}) AS firsts), 0)"


def _duplicates(wanted: set[int]) -> str:
    of_newest = (db.dialect().seconds("due_time"), "options", "keys")
    return f"""
        WITH found AS MATERIALIZED (
            SELECT k, {_retrying("unique_key")} AS retrying, {_unstarted("unique_key")} AS oldest,
                   {_unstarted("unique_key", "DESC")} AS newest
            FROM {_each(wanted)}
        )
        SELECT 'duplicates', k, retrying, oldest, newest,
               {", ".join(f"(SELECT {column} FROM {TASKS} WHERE id = newest)" for column in of_newest)},
               (SELECT leader_id FROM {ABSORBED} WHERE task_id = newest)
        FROM found"""


def last_run_of_leader() -> str:
    """The run that ends an `absorbed` call. If its leader was cancelled, the call still needs one."""
    return f"(SELECT id FROM {RUNS} WHERE task_id = absorbed.leader_id AND final AND status <> 'cancelled')"


def _ended(calls: list[int]) -> str:
    return f"""SELECT 'ended', task_id, {last_run_of_leader()} FROM {ABSORBED} AS absorbed
               WHERE task_id {db.among(calls)} AND {last_run_of_leader()} IS NOT NULL"""


def _starts(wanted: set[int]) -> str:
    sql = db.dialect()
    return f"""SELECT 'starts', limit_key, sum(starts), min(until), max(until) FROM {BUCKETS}
               WHERE limit_key {sql.among([*wanted])} AND until > {sql.now_in_microseconds} AND starts > 0
               GROUP BY limit_key"""


def _parked(wanted: set[int]) -> str:
    last = f"""SELECT id FROM {TASKS} WHERE parked AND limit_key = k AND queue = %(queue)s
               ORDER BY priority, virtual_time DESC, id DESC LIMIT 1"""
    return f"SELECT 'parked', k FROM {_each(wanted)} WHERE ({last}) IS NOT NULL"
