"""What becomes of a Celery call when somebody retries it, as it was or with edits."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from msgspec.structs import replace

from tasks_app.celery.backend import Backend
from tasks_app.celery.calling.collecting import context_in
from tasks_app.celery.canvases.repair import Repair
from tasks_app.celery.messages import HEADER, short_repr
from tasks_app.celery.routes import app
from tasks_app.celery.tasks import is_celery_task
from tasks_app.core import codec, encryption, registry
from tasks_app.core.masking import SHOWN_HEADER
from tasks_app.engine import hooks
from tasks_app.engine.database import db
from tasks_app.engine.enqueueing.enqueue import apply_middleware
from tasks_app.engine.tasks.new_tasks import NewTask, Owner
from tasks_app.exceptions import BelfryError, WrongState
from tasks_app.models import TaskRun
from tasks_app.models.canvases import CANVAS

# These were meant for the first try. With them a retry would expire at once, or have no retries of its own.
_SPENT_HEADERS = frozenset({"expires", "eta", "retries"})

logger = logging.getLogger("belfry")

_to_forget: ContextVar[set[str] | None] = ContextVar("to_forget", default=None)


@contextmanager
def all_or_none() -> Iterator[None]:
    """A transaction of retries. Redis cannot roll back, so the old states are forgotten only at its end."""
    with db.transaction():
        outer = _to_forget.set(stale := set[str]())
        try:
            yield
        finally:
            _to_forget.reset(outer)
        _forget_states(stale)


def has_followers(run: TaskRun) -> bool:
    """Whether a copy of the call would drop a chain, a chord, a callback or an errback."""
    return not {"canvas_id", "canvas"}.isdisjoint((run.headers or {}).get(HEADER, ()))


def _prepare(tasks: dict[TaskRun, NewTask]) -> dict[TaskRun, NewTask | BelfryError]:
    if not (calls := {run: task for run, task in tasks.items() if HEADER in task.headers}):
        return {}
    now = db.now().timestamp()
    answers: dict[TaskRun, NewTask | BelfryError] = {}
    repairs: dict[int | None, Repair] = {}
    for run, call in calls.items():
        try:
            answers[run] = _through_middleware(_reset_for_retry(run, call, now))
            if has_followers(run):
                if (canvas_id := call.headers[HEADER].get("canvas_id")) not in repairs:
                    repairs[canvas_id] = Repair(canvas_id)
                repairs[canvas_id].admit(run)
        except BelfryError as refusal:
            answers[run] = refusal
    stale = {str(run.external_id) for run, answer in answers.items() if isinstance(answer, NewTask)}
    _forget_states(stale.union(*(repair.carry_out(now) for repair in repairs.values())))
    return answers


def _reset_for_retry(run: TaskRun, call: NewTask, now: float) -> NewTask:
    stored = {**call.headers[HEADER], "retried_at": now}
    stored["headers"] = {k: v for k, v in stored.get("headers", {}).items() if k not in _SPENT_HEADERS}
    stored["properties"] = {k: v for k, v in stored.get("properties", {}).items() if k != "expiration"}
    stored.pop("refusal", None)
    if call.type != run.type or codec.decode(call.data) != run.data:
        _take_edits(stored, run, call)
    owner = call.owner or (Owner(CANVAS, stored["canvas_id"], None) if "canvas_id" in stored else None)
    return replace(call, headers={**call.headers, HEADER: stored}, owner=owner)


def _take_edits(stored: codec.Object, run: TaskRun, call: NewTask) -> None:
    if "body" in stored:
        raise WrongState(
            "The arguments of this call are not stored as JSON, so it can only be retried as it is."
        )
    if not is_celery_task(call.type):
        raise WrongState(f"{call.type} is no Celery task, so it cannot take the place of a Celery call.")
    places = stored.get("places", {})
    # `places` says which arguments were given by position, and the edited call may need it no longer. Another
    # task has other parameters. And if the old arguments did not fit their task, `places` holds them itself,
    # so keeping it would pass them beside the edited ones.
    if call.type != run.type or "args" in encryption.decrypt_value(places):
        stored["places"] = places = {}
    if SHOWN_HEADER in call.headers or call.options.encrypt:
        return  # Its caller has chosen what to show of the arguments, and the rest must stay hidden.
    args, kwargs = registry.require(call.type).join_call(codec.untagged(codec.decode(call.data)), places)
    stored["headers"] |= {"argsrepr": short_repr(tuple(args)), "kwargsrepr": short_repr(kwargs)}


def _through_middleware(call: NewTask) -> NewTask:
    """Let the middleware see the retry, which it may refuse.

    The call keeps the headers of its first caller, and not those of whoever retries it, since it passes them
    on to its links.
    """
    try:
        passed = apply_middleware(call)
    except Exception as error:
        raise WrongState(f"Middleware refused the retry: {error!r}") from error
    return replace(passed, headers={**passed.headers, **context_in(call.headers)})


def _forget_states(ids: Collection[str]) -> None:
    """Erase the old states of the calls from the result backend, so that they are pending again.

    This must precede the commit. After it, a worker could finish a retry and store its result, and we would
    erase that.
    """
    if (later := _to_forget.get()) is not None:
        later.update(ids)
        return
    if isinstance(backend := app.backend, Backend):
        backend.erase_all(ids)
        return
    try:
        for each in ids:
            backend.forget(each)
    except NotImplementedError:
        pass  # A result backend need not be able to forget, and a warning would not help.
    except Exception as error:
        logger.warning("The result backend will show the old failures until the retries end: %r", error)


hooks.before_retry.append(_prepare)
