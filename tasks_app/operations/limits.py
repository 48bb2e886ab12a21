"""Limits as operators see them: what each allows, how much of it is in use, and what it holds."""

from datetime import timedelta
from typing import NamedTuple

from tasks_app.core.durations import format_duration
from tasks_app.engine import db
from tasks_app.engine.gate import inspection
from tasks_app.engine.gate.rules import Kind, Rule
from tasks_app.models import LimitOverride, WorkerTask
from tasks_app.models.tasks import PARKED
from tasks_app.operations import clock, counts

# The others have no size, and Celery's pace is changed by its `rate_limit` command.
ADJUSTABLE = (Kind.CONCURRENCY, Kind.MAX_RUNNING, Kind.RATE)


class LimitState(NamedTuple):
    name: str
    allows: str
    override: str | None
    is_adjustable: bool
    taken: int  # By its busiest key.
    held: counts.Amount
    keys_held: int


def states() -> list[LimitState]:
    found = {
        use.rule.name: LimitState(
            use.rule.name,
            _in_words(use.rule),
            None if use.override is None else _in_words(_overridden(use.rule, use.override)),
            use.rule.kind in ADJUSTABLE,
            use.taken,
            _held(use.holding),
            len(use.holding),
        )
        for use in inspection.uses()
    }
    # No task has these at the moment, but the next that does will get them.
    for idle in LimitOverride.objects.exclude(name__in=found):
        found[idle.name] = LimitState(idle.name, "", f"{idle.size:g}", False, 0, counts.Amount(0), 0)
    return [*found.values()]


def why_held(task: WorkerTask) -> str:
    waited = f"It has been due for {_roughly((clock.now() - task.due_time).total_seconds())}."
    if (hold := inspection.hold_on(task.pk)) is None:
        return f"The limit that held it has been lifted, so it is about to go on. {waited}"
    if hold.rule.kind is Kind.UNIQUE and hold.behind:
        return f"Task {hold.behind} has absorbed it, and it ends when that does. {waited}"
    if hold.rule.kind is Kind.PAUSE:
        return waited
    sentences = [f"It is held by the limit “{hold.rule.name}”, which allows {_in_words(hold.rule)}."]
    if hold.behind:
        sentences.append(f"Task {hold.behind} goes first.")
    if hold.seconds_left is not None:
        sentences.append(f"There is room again in {_roughly(hold.seconds_left)}.")
    return " ".join([*sentences, waited])


def _held(keys: set[int]) -> counts.Amount:
    parked = WorkerTask.objects.filter(PARKED, limit_key__in=db.listed([*keys]))
    return counts.capped(parked) if keys else counts.Amount(0)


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
