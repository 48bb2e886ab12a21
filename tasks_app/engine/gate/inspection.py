"""The gate's view, for people: why a task is held, and how much of each limit is in use."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tasks_app.core import registry
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import ABSORBED, BUCKETS, FUTURE, RUNS, TASKS
from tasks_app.engine.gate import waking
from tasks_app.engine.gate.overrides import CurrentRules
from tasks_app.engine.gate.rules import DueTask, Kind, Rule, Rulebook
from tasks_app.engine.gate.usage import Usage
from tasks_app.engine.tasks import keys

MAX_KEYS = 1000
MAX_RUNNING_READ = 2000
MAX_BUCKETS = 20_000
BUSIEST_KEYS = 5  # Of each rate.


class Hold(NamedTuple):
    rule: Rule
    key: int
    seconds_left: float | None = None  # If it is time that the task waits for.
    behind: int | None = None  # The task that goes first, under `ordered`, or runs for it, under `unique`.


class KeyUse(NamedTuple):
    key: int
    task: DueTask  # One that has this key. Its id is 0 if none is known.
    taken: int
    is_full: bool
    holds_tasks: bool


class Use(NamedTuple):
    rule: Rule  # As its tasks were given it.
    override: float | None
    keys: list[KeyUse]  # The busiest first.


def hold_on(task_id: int) -> Hold | None:
    rules = CurrentRules()
    rows = rules.read_with((f"SELECT {DueTask.columns()} FROM {TASKS} WHERE id = {task_id:d}",))
    for entry in (rules.book.entry(DueTask(*row)) for row in rows):
        for rule, key in entry.bound:
            if rule.kind is Kind.UNIQUE:
                for (leader,) in db.query(f"SELECT leader_id FROM {ABSORBED} WHERE task_id = {task_id:d}"):
                    return Hold(rule, key, behind=leader)
            if key == entry.task.parked_on:
                usage = Usage.of([entry])
                opens_at, first = usage.opens_at(entry, rule, key), usage.next_in_order.get(key)
                left = opens_at and max(opens_at - usage.now, 0)
                return Hold(rule, key, left, None if first == task_id else first)
    return None


def uses() -> list[Use]:
    """Return the limits that types declare, that running or held tasks have, or that count past starts."""
    rules = CurrentRules()
    running = f"SELECT {DueTask.columns()} FROM {TASKS} WHERE lock_token IS NOT NULL LIMIT {MAX_RUNNING_READ}"
    tasks = [DueTask(*row) for row in rules.read_with(db.dialect().in_index_order(running))]
    parked = waking.parked_keys(None, MAX_KEYS)
    tasks += [entry.task for _, entry in waking.first_parked(parked)] if parked else []
    known = filter(None, map(registry.lookup, registry.names()))
    examples = [_example(each.name, each.options) for each in known]
    tasks = [*examples, *tasks, *_counted_by_rates(examples)]
    declared = Rulebook({}, rules.book.published)
    given = {rule.name: rule for task in tasks for rule, _ in declared.entry(task).bound}
    entries = [entry for entry in map(rules.book.entry, tasks) if entry.bound]
    usage, holding = Usage.of(entries) if entries else Usage(), {*parked}
    keys_of: dict[str, dict[int, KeyUse]] = {name: {} for name in given}
    for entry in entries:
        for rule, key in entry.bound:
            given.setdefault(rule.name, rule._replace(seconds=0))  # A pace that only an override gives.
            if key not in (its_keys := keys_of.setdefault(rule.name, {})):
                taken = len(usage.places[key]) + usage.starts[key]
                is_full = key in holding or taken >= max(rule.size, 1)
                its_keys[key] = KeyUse(key, entry.task, taken, is_full, key in holding)
    return [
        Use(given[name], rules.book.overrides.get(name), sorted(its_keys.values(), key=_busiest_first))
        for name, its_keys in sorted(keys_of.items())
    ]


def _busiest_first(use: KeyUse) -> tuple[int, bool]:
    return -use.taken, not use.holds_tasks


def _example(
    task_type: str, options: TaskOptions, task_id: int = 0, by_rate: Mapping[int, int] = {}
) -> DueTask:
    """A call that has the keys `by_rate`, and otherwise finds the use of the limits that have no key."""
    names = [limit.name(task_type) for limit in options.limits]
    stored = keys.encode([by_rate.get(db.digest(name)) or db.digest(name, None) for name in names])
    return DueTask(task_id, task_type, options.to_json(), False, 0, None, stored, None, 0, 0, None)


def _counted_by_rates(examples: list[DueTask]) -> Iterator[DueTask]:
    """A call for each of every rate's busiest keys. A start still counts when its task is long over."""
    latest = f"""SELECT * FROM {BUCKETS} WHERE until > {db.dialect().now_in_microseconds}
                 ORDER BY until DESC LIMIT {MAX_BUCKETS}"""
    ranked = f"""SELECT max(rate) AS rate, limit_key, max(task_id) AS task_id,
                        row_number() OVER (PARTITION BY max(rate) ORDER BY sum(starts) DESC) AS place
                 FROM ({latest}) AS latest GROUP BY limit_key"""
    busiest = db.probe(f"""SELECT rate, limit_key, task_id FROM ({ranked}) AS ranked
                           WHERE rate IS NOT NULL AND place <= {BUSIEST_KEYS}
                           ORDER BY place LIMIT {MAX_KEYS}""")
    if not busiest:
        return
    ids = db.among([task_id for _, _, task_id in busiest])
    places = (TASKS, "id"), (FUTURE, "id"), (RUNS, "task_id")
    looks = (f"SELECT {column}, type, options FROM {table} WHERE {column} {ids}" for table, column in places)
    book = Rulebook({})
    calls = {task_id: (task_type, stored) for task_id, task_type, stored in db.probe(" UNION ".join(looks))}
    # For a task that has been purged, any type that declares the rate will do.
    declaring = {
        db.digest(rule.name): (each.type, each.options)
        for each in examples
        for rule, _ in book.entry(each).bound
    }
    for rate, key, task_id in busiest:
        if call := calls.get(task_id) or declaring.get(rate):
            yield _example(call[0], book[call].options, task_id if task_id in calls else 0, {rate: key})
