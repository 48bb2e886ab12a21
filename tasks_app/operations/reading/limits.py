"""Limits as operators see them: what each allows, how much of it is in use, and what it holds."""

from datetime import timedelta
from itertools import islice
from typing import NamedTuple

from tasks_app.core.durations import format_duration
from tasks_app.engine.database import db
from tasks_app.engine.gate import inspection
from tasks_app.engine.gate.rules import Kind, Rule
from tasks_app.models import LimitOverride, WorkerTask
from tasks_app.models.tasks import PARKED
from tasks_app.operations import amounts, clock
from tasks_app.operations.reading import limit_keys

# The others have no size, and Celery's pace is changed by its `rate_limit` command.
ADJUSTABLE = (Kind.CONCURRENCY, Kind.MAX_RUNNING, Kind.RATE)


class FullKey(NamedTuple):
    value: str | None  # None if it cannot be shown, or its tasks are gone.
    task_id: int | None  # One that has it.
    taken: int


class LimitState(NamedTuple):
    name: str
    allows: str
    override: str | None
    is_adjustable: bool
    taken: int  # By its busiest key.
    held: amounts.Amount
    keys_held: int
    full_keys: list[FullKey]  # The busiest few.


def states(*, with_keys: bool = False) -> list[LimitState]:
    """Keys are made of arguments, so ask for them only for somebody who may see tasks."""
    uses, found = inspection.uses(), {}
    full = {use.rule.name: _full_keys(use) if with_keys else [] for use in uses}
    calls = limit_keys.calls([each.task.id for its_keys in full.values() for each in its_keys])
    for rule, override, keys in uses:
        holding = {each.key for each in keys if each.holds_tasks}
        found[rule.name] = LimitState(
            rule.name,
            _in_words(rule),
            None if override is None else _in_words(_overridden(rule, override)),
            rule.kind in ADJUSTABLE,
            keys[0].taken if keys else 0,
            _held(holding),
            len(holding),
            [
                FullKey(
                    limit_keys.value(rule, each.key, calls.get(each.task.id)),
                    each.task.id or None,
                    each.taken,
                )
                for each in full[rule.name]
            ],
        )
    # No task has these at the moment, but the next that does will get them.
    for idle in LimitOverride.objects.exclude(name__in=found):
        found[idle.name] = LimitState(idle.name, "", f"{idle.size:g}", False, 0, amounts.Amount(0), 0, [])
    return [*found.values()]


def _full_keys(use: inspection.Use) -> list[inspection.KeyUse]:
    full = (each for each in use.keys if each.is_full and limit_keys.is_own(use.rule, each.key, each.task))
    return [*islice(full, inspection.BUSIEST_KEYS)]


def why_held(task: WorkerTask) -> str:
    waited = f"It has been due for {_roughly((clock.now() - task.due_time).total_seconds())}."
    if (hold := inspection.hold_on(task.pk)) is None:
        return f"The limit that held it has been lifted, so it is about to go on. {waited}"
    if hold.rule.kind is Kind.UNIQUE and hold.behind:
        return f"Task {hold.behind} has absorbed it, and it ends when that does. {waited}"
    if hold.rule.kind is Kind.PAUSE:
        return waited
    sentences = [f"It is held by the limit “{hold.rule.name}”, which allows {_in_words(hold.rule)}."]
    if key := limit_keys.value(hold.rule, hold.key, task):
        sentences.insert(0, f"Its key is “{key}”.")
    if hold.behind:
        sentences.append(f"Task {hold.behind} goes first.")
    if hold.seconds_left is not None:
        sentences.append(f"There is room again in {_roughly(hold.seconds_left)}.")
    return " ".join([*sentences, waited])


def _held(keys: set[int]) -> amounts.Amount:
    parked = WorkerTask.objects.filter(PARKED, limit_key__in=db.id_list([*keys]))
    return amounts.capped(parked) if keys else amounts.Amount(0)


def _overridden(rule: Rule, size: float) -> Rule:
    return rule._replace(seconds=size) if rule.kind is Kind.PACE else rule._replace(size=int(size))


def _in_words(rule: Rule) -> str:
    span = format_duration(timedelta(seconds=rule.seconds))
    match rule.kind:
        case Kind.RATE:
            return f"{rule.size:,} in {span}"
        case Kind.PACE:
            return f"one start every {span}" if rule.seconds else "any pace"
        case Kind.PAUSE:
            return "no start"
        case Kind.ORDER:
            return "one at a time, oldest first"
        case Kind.UNIQUE:
            return f"one at a time, {span} after the last call" if rule.seconds else "one at a time"
    return f"{rule.size:,} at once"


def _roughly(seconds: float) -> str:
    return format_duration(timedelta(seconds=max(round(seconds), 1)))
