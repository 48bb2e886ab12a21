"""Making parked tasks ready when their key has room, so that a claim looks at them again.

It takes no lock, so there is a race. A claim finds a limit full, and parks task B. Before that commits, task
A under the same limit is settled, and its process finds nothing parked. B would now wait beside a free place.
So each side looks after its own commit: the settling for parked tasks, and the claim for room. Whichever
commits last sees both. If a process dies between its commit and its look, upkeep's sweep wakes the task.
"""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from django.db import DEFAULT_DB_ALIAS, Error, connections, transaction

from tasks_app.engine.database import db, db_errors, dead_rows
from tasks_app.engine.database.connection import is_engine_connection
from tasks_app.engine.database.dialects import BUCKETS, IS_PARKED, READY_ORDER, TASKS, WOKEN, PostgreSQL
from tasks_app.engine.gate import overrides, rates, uniqueness
from tasks_app.engine.gate.rates import Buckets
from tasks_app.engine.gate.rules import DueTask, Entry, Kind
from tasks_app.engine.gate.uniqueness import MAX_WOKEN
from tasks_app.engine.gate.usage import Usage, next_in_order
from tasks_app.engine.rings import wakeups
from tasks_app.engine.tasks import keys
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome

SWEPT_KEYS, EXPIRED_BUCKETS = 200, 5000  # At a time.
SWEEP_SECONDS = 1.0
SOON_SECONDS, WATCHFUL_SECONDS = 0.02, 0.1

logger = logging.getLogger("belfry")


def after_commit(action: Callable[[], object]) -> None:
    if db.in_transaction():
        transaction.on_commit(partial(ignoring_outages, action))
    else:
        ignoring_outages(action)


def ignoring_outages(action: Callable[[], object]) -> None:
    """What has been committed stands even if this fails, and a later claim or sweep does it then."""
    try:
        action()
    except Error as error:
        if not db_errors.is_transient(error):
            raise
        logger.warning("Tasks that wait for a limit will be woken later: %s", error)
        if not db.in_transaction():
            db.disconnect()


def release(ended: Sequence[Outcome]) -> None:
    """Pass on the places of attempts that have been settled."""
    if limited := [
        each
        for each in ended
        if (task := each.task).keys or task.max_running or task.permit or task.limit_key
    ]:
        after_commit(partial(_release, limited))


def _release(ended: list[Outcome]) -> None:
    left: Counter[int] = Counter()
    buckets, leaders, order_keys = Buckets(), [], set()
    for outcome in ended:
        task = outcome.task
        left.update(_keys_of(task))
        if task.keys and task.options.ordered:
            order_keys.update(keys.decode(task.keys)[len(task.options.limits) :][:1])
        if task.permit and task.permit.missed:
            buckets.refund([task.permit])
        elif task.permit and task.permit.started and task.limit_key:  # Worth a write only where tasks wait.
            buckets.count_real_start(task.permit, task.permit.started)
        if task.keys and not outcome.next_attempt and task.options.unique:
            leaders.append(task.id)
    if statements := (*buckets.statements(), *(uniqueness.after_ending(leaders) if leaders else ())):
        _ring(db.probe(*statements))
    # An `ordered` key has one place, which is now free, so there is nothing to count.
    _unpark(_next_in_order(order_keys))
    wake({key: count for key, count in left.items() if key not in order_keys})


def _keys_of(task: ClaimedTask) -> set[int]:
    found = set(keys.decode(task.keys)) if task.keys else set()
    if task.max_running:
        found.add(keys.running_key(task.type, task.name))
    if task.permit:
        found.update(key for key, _, _ in task.permit.counted)
    if task.limit_key:
        found.add(task.limit_key)
    return found


def wake(left: Mapping[int, int]) -> bool:
    """Wake tasks of the keys that have room, and return whether any were. `left` tasks just left each."""
    if not (left and (heads := first_parked([*left]))):
        return False
    usage = Usage.of(entry for _, entry in heads)
    by_count: defaultdict[tuple[str, int], list[tuple[int]]] = defaultdict(list)
    order_keys, timers = set(), Buckets()
    for queue, entry in heads:
        key = entry.task.parked_on or 0
        # If the code has changed its limits, it is for a claim to give it the new ones.
        bound = () if entry.terms.renewed else entry.bound
        rule = next((rule for rule, its_key in bound if its_key == key), None)
        if rule and rule.kind is Kind.ORDER:
            if not usage.places[key]:
                order_keys.add(key)
            continue
        room = usage.room(entry, rule, key) if rule else MAX_WOKEN  # Its rule has been lifted.
        if room > 0 or entry.task.id in usage.ended_by:
            # Quick tasks share a place, so a claim can use more than there is room for.
            count = room if rule and rule.kind in (Kind.RATE, Kind.PACE) else max(room, 2 * left[key], 1)
            by_count[queue, min(count, MAX_WOKEN)].append((key,))
        elif rule and rule.kind is not Kind.RATE and (moment := usage.opens_at(entry, rule, key)):
            timers.set_timer(key, moment)
    sql, parameters, chosen = db.dialect(), {}, _next_in_order(order_keys)
    for number, ((queue, count), its_keys) in enumerate(by_count.items()):
        parameters[f"queue{number}"] = queue
        first = f"""SELECT id FROM {TASKS} WHERE parked AND limit_key = k AND queue = %(queue{number})s
                    ORDER BY {READY_ORDER} LIMIT {count} {sql.skip_locked}"""
        chosen.append(f"SELECT found.value FROM {sql.for_each(sql.number_rows('k', its_keys), first)}")
    return _unpark(chosen, timers.statements(), **parameters)


def _next_in_order(order_keys: Collection[int]) -> list[str]:
    """Return the query, if one is needed, that locks the parked task whose turn it is under each key."""
    if not order_keys:
        return []
    sql = db.dialect()
    any_parked = f"SELECT id FROM {TASKS} WHERE parked AND limit_key = k ORDER BY queue LIMIT 1"
    turns = f"""SELECT {next_in_order()} FROM {sql.number_rows("k", [(key,) for key in order_keys])}
                WHERE ({any_parked}) IS NOT NULL"""
    return [f"SELECT id FROM {TASKS} WHERE id {sql.among_results(turns)} AND {IS_PARKED} {sql.skip_locked}"]


def _unpark(chosen: Sequence[str], then: db.Statements = (), **parameters: object) -> bool:
    """Wake the tasks whose ids the `chosen` queries give, and return whether there were any."""
    sql = db.dialect()
    waking = [
        f"UPDATE {TASKS} SET parked = false WHERE id {sql.among_results(ids)} RETURNING {WOKEN}"
        for ids in chosen
    ]
    statements = (*(sql.by_index(*map(db.Preparable, waking)) if waking else ()), *then)
    if statements and isinstance(sql, PostgreSQL) and _commits_by_itself():
        # It need not wait for the disk. If a crash of the database undoes it, the next sweep does it again.
        statements = ("SET LOCAL synchronous_commit = off", *statements)
    return _ring(db.probe(*statements, **parameters) if statements else [])


def _commits_by_itself() -> bool:
    """Whether the next statement is surely a transaction of its own, and no part of a caller's."""
    return is_engine_connection(connections[DEFAULT_DB_ALIAS]) and not db.in_transaction()


def first_parked(wanted: Sequence[int]) -> list[tuple[str, Entry]]:
    """Return the first task that is parked on each of the keys, in each queue that has one."""
    sql, parked = db.dialect(), f"FROM {TASKS} WHERE parked AND limit_key = k"
    heads = f"""
        WITH RECURSIVE lines(k, in_queue) AS (
            SELECT k, (SELECT queue {parked} ORDER BY queue LIMIT 1)
            FROM {sql.number_rows("k", [(key,) for key in wanted])}
            UNION ALL
            SELECT k, (SELECT queue {parked} AND queue > in_queue ORDER BY queue LIMIT 1)
            FROM lines WHERE in_queue IS NOT NULL
        )
        SELECT (SELECT id {parked} AND queue = in_queue ORDER BY {READY_ORDER} LIMIT 1)
        FROM lines WHERE in_queue IS NOT NULL"""
    rules = overrides.CurrentRules()
    reading = f"SELECT queue, {DueTask.columns()} FROM {TASKS} WHERE id {sql.among_results(heads)}"
    rows = rules.read_with(sql.in_index_order(*sql.by_index(db.Preparable(reading))))
    return [(queue, rules.book.entry(DueTask(*columns))) for queue, *columns in rows]


def parked_keys(after: int | None, most: int) -> list[int]:
    """Return keys that tasks are parked on, in order, at the cost of one index probe for each."""
    first = f"SELECT limit_key FROM {TASKS} WHERE parked {{}} ORDER BY limit_key LIMIT 1"
    rows = db.probe(f"""
        WITH RECURSIVE found(k, number) AS (
            SELECT ({first.format("" if after is None else f"AND limit_key > {after}")}), 1
            UNION ALL
            SELECT ({first.format("AND limit_key > k")}), number + 1 FROM found
            WHERE k IS NOT NULL AND number < {most}
        )
        SELECT k FROM found WHERE k IS NOT NULL
    """)
    return [key for (key,) in rows]


def wake_all() -> None:
    """For a claimer that has no upkeep beside it, and after a limit has changed."""
    while len(rates.take_expired(EXPIRED_BUCKETS)) == EXPIRED_BUCKETS:
        pass
    after = _sweep(None)
    while after is not None:
        after = _sweep(after)


def _sweep(after: int | None) -> int | None:
    """Look at some of the keys, and return the one to go on after, or None at the end."""
    if found := parked_keys(after, SWEPT_KEYS):
        wake(dict.fromkeys(found, 0))
    return found[-1] if len(found) == SWEPT_KEYS else None


def _ring(woken: list[db.Row]) -> bool:
    for queue, *position in woken:
        if floor := dead_rows.ready.get(queue):
            floor.lower_to(*position)
    for queue in {row[0] for row in woken}:
        wakeups.ring(queue)
    return bool(woken)


class Waker:
    """Upkeep's part: it wakes the tasks that have waited for a time, and sweeps."""

    def __init__(self) -> None:
        self._next_sweep = self._watchful_until = 0.0
        self._swept_to: int | None = None

    @staticmethod
    def survey() -> str:
        """The columns that `wake_due` takes, for a `db.probe` that reads others too."""
        return f"""{db.dialect().now_in_microseconds}, (SELECT until FROM {BUCKETS} ORDER BY 1 LIMIT 1),
                   (SELECT limit_key FROM {TASKS} WHERE parked ORDER BY 1 LIMIT 1)"""

    def wake_due(self, now: int, first_end: int | None, any_parked: int | None) -> float:
        """Do what is due, and return the seconds until more is."""
        if any_parked and time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + SWEEP_SECONDS
            self._swept_to = _sweep(self._swept_to)
        if first_end is not None and first_end <= now:
            expired = rates.take_expired(EXPIRED_BUCKETS)
            if any_parked and expired and wake(dict.fromkeys(expired, 0)):
                self._watchful_until = time.monotonic() + WATCHFUL_SECONDS
            return 0.001 if expired and (any_parked or len(expired) == EXPIRED_BUCKETS) else SWEEP_SECONDS
        # The claim of a task that was just woken is about to set the next timer.
        wait = SOON_SECONDS if time.monotonic() < self._watchful_until else SWEEP_SECONDS
        return min(wait, float(first_end - now) / rates.MICROSECONDS) if first_end and any_parked else wait
