"""The keys of limits in words. Only their digests are stored, so each is made again from a task that has it.

It is made of the arguments as pages show them, and is shown only if it then has the same digest. So a key
that depends on a secret, or on arguments that are hidden or encrypted, is never shown.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
from django.db.models.functions import Length

from tasks_app.core import masking, registry
from tasks_app.core.limits import key_value
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import db
from tasks_app.engine.gate.rules import DueTask, Kind, Rule, Rulebook
from tasks_app.engine.tasks import keys
from tasks_app.exceptions import BelfryError
from tasks_app.models import FutureTask, TaskRun, WorkerTask
from tasks_app.models.tasks import Call
from tasks_app.models.workflows import WORKFLOW
from tasks_app.operations.reading.task_rows import LONGEST_DESCRIBED
from tasks_app.workflows.messages import part

LONGEST_SHOWN = 100


def is_own(rule: Rule, key: int, task: DueTask) -> bool:
    """Whether it is one key among others, and not the one count of a limit that has no key."""
    match rule.kind:
        case Kind.CONCURRENCY | Kind.RATE:
            return key != db.digest(rule.name, None)
        case Kind.MAX_RUNNING:
            return task.name is not None
        case Kind.ORDER:
            return isinstance(Rulebook({})[task.type, task.options].options.ordered, str)
    return rule.kind is Kind.UNIQUE


def calls(task_ids: Sequence[int]) -> dict[int, Call]:
    """Each of these tasks from whichever table it is in, unless its arguments are very large."""
    found: dict[int, Call] = {}
    tables: list[tuple[Any, str]] = [(WorkerTask, "id"), (FutureTask, "id"), (TaskRun, "task_id")]
    for model, column in tables:
        if missing := [*{*task_ids} - {0, *found}]:
            rows = model.objects.filter(**{f"{column}__in": db.id_list(missing)})
            small = rows.alias(size=Length("data")).filter(size__lte=LONGEST_DESCRIBED)
            wanted = small.only(column, "type", "name", "data", "headers", "options", "owner_kind")
            found |= {getattr(row, column): row for row in wanted}
    return found


def value(rule: Rule, key: int, call: Call | None) -> str | None:
    if call is None:
        return None
    try:
        text = call.name if rule.kind is Kind.MAX_RUNNING else _made_again(rule, key, call)
    except (BelfryError, msgspec.MsgspecError):
        return None
    return text if text is None or len(text) <= LONGEST_SHOWN else text[:LONGEST_SHOWN] + "…"


def _made_again(rule: Rule, key: int, call: Call) -> str | None:
    options = msgspec.convert(call.options, TaskOptions)
    arguments = masking.masked_value(masking.shown(call.type, call.data, call.headers))
    if not isinstance(arguments, dict):
        return None
    if call.owner_kind == WORKFLOW:
        arguments = part(part(part(arguments, "message"), "data"), "options")
    elif known := registry.lookup(call.type):
        arguments = known.key_arguments(arguments)
    recipes = {Kind.ORDER: options.ordered, Kind.UNIQUE: options.unique}
    recipe = recipes.get(rule.kind) or dict(keys.named(call.type, options)).get(rule.name)
    if not isinstance(recipe, str):
        return None
    text = key_value(recipe, arguments)
    if rule.kind in recipes:
        made = keys.of_arguments(call.type, arguments, options)
        return text if key in (made.order_key, made.unique_key) else None
    return text if key == db.digest(rule.name, text) else None
