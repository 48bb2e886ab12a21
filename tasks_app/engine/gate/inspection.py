"""The gate's view, for people: why a task is held, and how much of each limit is in use."""

from collections.abc import Iterable
from typing import NamedTuple

from tasks_app.core import registry
from tasks_app.engine import db
from tasks_app.engine.dialects import ABSORBED, TASKS
from tasks_app.engine.gate import keys, waking
from tasks_app.engine.gate.overrides import CurrentRules
from tasks_app.engine.gate.rules import Due, Entry, Kind, Rule, Rulebook
from tasks_app.engine.gate.usage import Usage

MOST_KEYS = 1000
MOST_RUNNING = 2000


class Hold(NamedTuple):
    rule: Rule
    seconds_left: float | None = None  # If it is time that the task waits for.
    behind: int | None = None  # The task that goes first, under `ordered`, or runs for it, under `unique`.


class Use(NamedTuple):
    rule: Rule  # As its tasks were given it.
    override: float | None
    taken: int  # By its busiest key.
    holding: set[int]  # The keys that have parked tasks.


def hold_on(task_id: int) -> Hold | None:
    rules = CurrentRules()
    rows = rules.read_with((f"SELECT {Due.columns()} FROM {TASKS} WHERE id = {task_id:d}",))
    for entry in (rules.book.entry(Due(*row)) for row in rows):
        for rule, key in entry.bound:
            if rule.kind is Kind.UNIQUE:
                for (leader,) in db.query(f"SELECT leader_id FROM {ABSORBED} WHERE task_id = {task_id:d}"):
                    return Hold(rule, behind=leader)
            if key == entry.task.parked_on:
                usage = Usage.of([entry])
                opens_at, first = usage.opens_at(entry, rule, key), usage.next_in_order.get(key)
                left = opens_at and max(opens_at - usage.now, 0)
                return Hold(rule, left, None if first == task_id else first)
    return None


def uses() -> list[Use]:
    """Return the limits that task types declare, or that tasks now running or held have, by name."""
    rules = CurrentRules()
    running = f"SELECT {Due.columns()} FROM {TASKS} WHERE lock_token IS NOT NULL LIMIT {MOST_RUNNING}"
    tasks = [Due(*row) for row in rules.read_with(db.dialect().in_index_order(running))]
    parked = waking.parked_keys(None, MOST_KEYS)
    tasks += [entry.task for _, entry in waking.first_parked(parked)] if parked else []
    tasks = [*_examples(filter(None, map(registry.lookup, registry.names()))), *tasks]
    declared = Rulebook({}, rules.book.published)
    given = {rule.name: rule for task in tasks for rule, _ in declared.entry(task).bound}
    entries = [entry for entry in map(rules.book.entry, tasks) if entry.bound]
    usage = Usage.of(entries) if entries else Usage()
    keys_of: dict[str, set[int]] = {name: set() for name in given}
    for rule, key in _bound(entries):
        given.setdefault(rule.name, rule._replace(seconds=0))  # A pace that only an override gives.
        keys_of.setdefault(rule.name, set()).add(key)
    return [
        Use(
            given[name],
            rules.book.overrides.get(name),
            max((len(usage.places[key]) + usage.starts[key] for key in its_keys), default=0),
            its_keys.intersection(parked),
        )
        for name, its_keys in sorted(keys_of.items())
    ]


def _bound(entries: list[Entry]) -> list[tuple[Rule, int]]:
    return [each for entry in entries for each in entry.bound]


def _examples(task_types: Iterable[registry.TaskType]) -> Iterable[Due]:
    """A call of each type, which finds the use of the limits that have no key."""
    for known in task_types:
        stored = keys.encode([db.digest(limit.name(known.name), None) for limit in known.options.limits])
        yield Due(0, known.name, known.options.to_json(), False, 0, None, stored, None, 0, 0, None)
