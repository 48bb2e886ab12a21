"""The limits that the code declares now. A waiting task follows them, unless its call chose its own.

During a deploy, workers disagree about them. So each offers its own to the database, which keeps those of
the worker that started last. That worker renews them, and once it is gone, the next youngest takes over.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache

import msgspec

from tasks_app import conf
from tasks_app.core import registry
from tasks_app.core.limits import Limit
from tasks_app.core.options import TaskOptions
from tasks_app.engine import duties
from tasks_app.engine.database import bulk, db
from tasks_app.engine.tasks import keys
from tasks_app.models.gate import DeclaredLimits

DECLARATIONS = DeclaredLimits._meta.db_table
RENEW_SECONDS = 10


class Declaration(msgspec.Struct, frozen=True, omit_defaults=True):
    limits: tuple[Limit, ...] = ()
    max_running: int | None = None
    maximum_parallel_instances: int | None = None
    interval: float = 0  # Of Celery's `rate_limit`.


_decode = msgspec.json.Decoder(Declaration).decode


def reading() -> str:
    """A query for the type and the JSON of each declaration that a living worker has published."""
    return f"SELECT type, limits FROM {DECLARATIONS} WHERE NOT {_has_lapsed()}"


def _has_lapsed() -> str:
    now = db.dialect().seconds(db.dialect().now)
    return f"{DECLARATIONS}.renewed < {now} - {RENEW_SECONDS + conf.LOCK_TIMEOUT.value}"


def in_force(task_type: str, published: Mapping[str, str]) -> Declaration | None:
    """`published` is from `reading`. It lacks the types that never had a limit."""
    return _decode(published[task_type]) if task_type in published else _of_this_code(task_type)


def _of_this_code(task_type: str) -> Declaration | None:
    with suppress(Exception):  # A type that cannot be defined must not stop the queue. Its tasks will fail.
        if known := registry.lookup(task_type):
            given, interval = known.options, known.interval.total_seconds() if known.interval else 0
            return Declaration(given.limits, given.max_running, given.maximum_parallel_instances, interval)
    return None


@duties.every(RENEW_SECONDS)
def publish() -> None:
    recorded = {task_type for (task_type,) in db.query(f"SELECT type FROM {DECLARATIONS}")}
    started = _start_of_this_worker()
    offered = {name: text for name, text in _all_of_this_code().items() if text != "{}" or name in recorded}
    if not offered:
        return
    given, parameters = bulk.select_values(
        {"type": ("text", [*offered]), "limits": ("text", [*offered.values()])}
    )
    now = db.dialect().seconds(db.dialect().now)
    # In one order, so that two workers cannot deadlock.
    db.query(
        f"""INSERT INTO {DECLARATIONS} (type, limits, worker_started, renewed)
            SELECT type, limits, {started}, {now} FROM ({given}) AS offered WHERE true ORDER BY type
            ON CONFLICT (type) DO UPDATE
            SET limits = excluded.limits, worker_started = excluded.worker_started, renewed = excluded.renewed
            WHERE {DECLARATIONS}.worker_started <= {started} OR {_has_lapsed()}""",
        **parameters,
    )


@cache
def _start_of_this_worker() -> float:
    return db.now().timestamp()


@cache
def _all_of_this_code() -> dict[str, str]:
    declared = {name: _of_this_code(name) for name in registry.names()}
    return {name: msgspec.json.encode(each).decode() for name, each in declared.items() if each is not None}


def renewed(task_type: str, stored: TaskOptions, declared: Declaration | None) -> TaskOptions | None:
    """Return a waiting task's options with the limits that are declared now, or None if nothing changes."""
    if declared is None:
        return None
    following = stored.following_the_code
    limits = {name: getattr(declared, name) for name in following}
    if all(getattr(stored, name) == limit for name, limit in limits.items()):
        return None
    options = msgspec.structs.replace(stored, **limits, inherited=following)
    if needs_arguments(task_type, stored, options):
        try:
            registry.require(task_type).check_keys(options)
        except Exception:  # The key is a function of newer code, so it is left to a worker that has that.
            return None
    return options


def needs_arguments(task_type: str, stored: TaskOptions, options: TaskOptions) -> bool:
    earlier = keys.named(task_type, stored)
    return any(key and (name, key) not in earlier for name, key in keys.named(task_type, options))
