"""What a due task has to wait for, by its options, its type and the operators' overrides."""

from collections.abc import Mapping
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import msgspec

from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import db
from tasks_app.engine.gate import declarations
from tasks_app.engine.tasks import keys

# PostgreSQL keeps all locks in one small table, so the keys of a type or a scope share this many.
LOCKS_PER_GROUP = 32


class Kind(Enum):
    """`max_running` is counted and enforced by the same code as a `Concurrency`. Only its key is another.

    That comes from the columns `type` and `name`, and is not among the stored `keys`. So the limit also
    counts running tasks of the type that were enqueued without it.
    """

    CONCURRENCY = "concurrency"
    MAX_RUNNING = "max_running"
    RATE = "rate"
    PACE = "pace"
    ORDER = "ordered"
    UNIQUE = "unique"
    PAUSE = "pause"


class Rule(NamedTuple):
    kind: Kind
    name: str
    group: int  # Whoever counts one of its keys holds one of the locks from this number on.
    size: int = 1
    seconds: float = 0  # The window of a rate, the interval of a pace, or the quiet that a debounce needs.
    is_shared: bool = False  # Whether tasks of other types may count against it.


class DueTask(msgspec.Struct, gc=False):
    """A row of the worker table, as the gate reads it."""

    id: int
    type: str
    options: str
    alone: bool
    size: int
    name: str | None
    keys: str | None
    parked_on: int | None  # It stays when the task is woken.
    priority: int
    virtual_time: int
    due: float | None  # Seconds since the epoch. Not read for a task without options.
    fair_key: int | None = None
    is_moved_up: bool = False

    @staticmethod
    def columns() -> str:
        sql = db.dialect()
        return f"""id, type, options, alone, {sql.data_size}, name, keys, limit_key, priority, virtual_time,
                   CASE WHEN options <> '{{}}' THEN {sql.seconds("due_time")} END, fair_key, is_moved_up"""


class Terms(NamedTuple):
    """All that holds for the tasks of one type and one set of options."""

    options: TaskOptions
    stored: tuple[Rule, ...]  # In the order of a task's `keys`.
    max_running: Rule | None
    of_type: tuple[tuple[Rule, int], ...]  # Its pause and its pace, each with its key.
    is_free: bool  # Whether there is nothing to decide.
    renewed: TaskOptions | None  # What the options must become, if the code has changed their limits.


class Entry(NamedTuple):
    task: DueTask
    terms: Terms
    bound: list[tuple[Rule, int]]  # Its rules, each with its key.


class Rulebook(dict[tuple[str, str], Terms]):
    """The terms for each type and options in JSON, under the overrides and declarations of one moment."""

    def __init__(self, overrides: Mapping[str, float], published: Mapping[str, str] = {}) -> None:
        self.overrides = overrides
        self.published = published  # The stored `declarations`, by type.

    def entry(self, task: DueTask) -> Entry:
        terms = self[task.type, task.options]
        bound = list(zip(terms.stored, keys.decode(task.keys), strict=False)) if task.keys else []
        if terms.max_running:
            bound.append((terms.max_running, keys.running_key(task.type, task.name)))
        bound += terms.of_type
        return Entry(task, terms, bound)

    def __missing__(self, subject: tuple[str, str]) -> Terms:
        task_type, options = subject[0], _readable(subject[1])
        group, stored = _group("type", task_type), []
        for limit in options.limits:
            rule = Rule(
                Kind.RATE if limit.per else Kind.CONCURRENCY,
                limit.name(task_type),
                _group("scope", limit.scope) if limit.scope else group,
                limit.size,
                limit.per or 0,
                is_shared=bool(limit.scope),
            )
            stored.append(self._overridden(rule))
        if options.ordered:
            stored.append(Rule(Kind.ORDER, f"{task_type}: ordered", group))
        if options.unique:
            stored.append(Rule(Kind.UNIQUE, f"{task_type}: unique", group, seconds=options.debounce or 0))
        max_running, of_type = None, []
        if size := options.running_limit:
            max_running = self._overridden(Rule(Kind.MAX_RUNNING, f"{task_type}: max_running", group, size))
        if (paused := pause_name(task_type)) in self.overrides:
            of_type.append((Rule(Kind.PAUSE, paused, group, size=0), db.digest("pause", task_type)))
        declared = declarations.in_force(task_type, self.published)
        if interval := self.overrides.get(pace_name(task_type), declared.interval if declared else 0):
            # Starts that were spaced by another interval do not count against this one.
            key = db.digest("pace", task_type, interval)
            of_type.append((Rule(Kind.PACE, pace_name(task_type), group, seconds=interval), key))
        renewed = declarations.renewed(task_type, options, declared)
        has_limits = stored or max_running or of_type or options.inherited or renewed
        is_free = not (has_limits or options.expires or options.fair)
        self[subject] = terms = Terms(options, tuple(stored), max_running, tuple(of_type), is_free, renewed)
        return terms

    def _overridden(self, rule: Rule) -> Rule:
        return rule._replace(size=int(self.overrides.get(rule.name, rule.size)))


def pace_name(task_type: str) -> str:
    return f"{task_type}: pace"


def pause_name(task_type: str) -> str:
    return f"{task_type}: paused"


@lru_cache(maxsize=1024)
def _group(*name: str) -> int:
    return db.digest("locks", *name) // 2


def _readable(options: str) -> TaskOptions:
    """A damaged task must not stop its queue. It is let through, and fails when it is run."""
    try:
        return TaskOptions.from_json(options)
    except msgspec.DecodeError:
        return TaskOptions()
