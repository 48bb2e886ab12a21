"""The ways in which an attempt can end, and whether another one follows."""

import logging
import random
import traceback
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from tasks_app import conf
from tasks_app.core import annotated, codec, encryption, registry, retries
from tasks_app.core.masking import PARAMS_HEADER, masked_text
from tasks_app.core.options import Moment, checked_moment
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import as_json
from tasks_app.engine.tasks.checkpoints import is_hand_over
from tasks_app.engine.tasks.claimed import SLOT_HEADER, ClaimedTask
from tasks_app.exceptions import BelfryError, Fail, MissingKey, Retry
from tasks_app.models import RunStatus

MAX_CRASHES = 3
NO_DATABASE_SECONDS = 1.0
EXPIRED = "Expired before a worker could start it."
HANDED_OVER = "Its worker was told to stop, so it goes on from its checkpoint."

# Every traceback would begin with the same frames from these files.
_CALLERS = (str(Path(conf.__file__).with_name("worker")), registry.__file__, annotated.__file__)

logger = logging.getLogger(__name__)


class NextAttempt(msgspec.Struct, omit_defaults=True):
    """When a task that is not over runs again, and its columns that change. Those of JSON are text."""

    when: Moment
    writes_run: bool = True  # Whether the attempt that has just ended gets a history row.
    attempt: int | None = None
    attempts: int | None = None
    crashes: int | None = None
    alone: bool | None = None
    data: str | None = None
    headers: str | None = None
    options: str | None = None
    queue: str | None = None
    priority: int | None = None
    unknown_since: datetime | None = None
    progress: str | None = None
    columns: dict[str, Any] | None = None  # Any others. Here, None is a value.

    def changes(self) -> dict[str, object]:
        given = msgspec.structs.asdict(self)
        del given["when"], given["writes_run"], given["columns"]
        return {name: value for name, value in given.items() if value is not None} | (self.columns or {})


class Outcome(msgspec.Struct):
    task: ClaimedTask
    status: RunStatus
    result: str | None = None  # JSON
    error: str = ""
    traceback: str = ""
    next_attempt: NextAttempt | None = None
    started: float | None = None  # Seconds since the epoch, by the database's clock.
    duration: float | None = None
    run_id: int | None = None  # Set when it is settled.
    exception: BaseException | None = None  # Only in the process that raised it, until it is announced.
    is_progress: bool = False  # It goes on from where it got to, so an atomic task's writes must commit.


class Ended(Exception):
    """Raised by a task type that has worked out the outcome itself."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome.error)
        self.outcome = outcome


def failed(task: ClaimedTask, error: BaseException | str, status: RunStatus = RunStatus.FAILED) -> Outcome:
    """A failure that costs an attempt."""
    if isinstance(error, Ended):
        return error.outcome
    outcome = given_up(task, error, status)
    if not is_final(task, error):
        outcome.next_attempt = NextAttempt(_pause(task), attempt=task.attempt + 1)
    return outcome


def is_final(task: ClaimedTask, error: BaseException | str) -> bool:
    """Text is a failure that Belfry saw, such as a timeout. `retry_on` judges only exceptions."""
    if is_hand_over(error):
        return False
    is_last = task.attempt >= task.attempts
    if isinstance(error, Retry):
        return error.counts and is_last
    return is_last or not (isinstance(error, str) or retries.is_retried(error, task.options.retry_on))


def _pause(task: ClaimedTask) -> float:
    options, backoff = task.options, task.options.backoff
    # A deploy may have changed the function since the task was stored.
    if not retries.is_usable(backoff) and (known := registry.lookup(task.type)):
        logger.warning("This worker lacks the backoff %s, so that of %s applies.", backoff, task.type)
        backoff = known.options.backoff
    failures = max(options.attempts - (task.attempts - task.attempt), 1)
    return retries.pause(failures, backoff, options.max_backoff)


def given_up(task: ClaimedTask, error: BaseException | str, status: RunStatus = RunStatus.FAILED) -> Outcome:
    """An ending that no other attempt follows, however many are left."""
    # An error is copied to many places, so it is rid of the task's secrets here, before it is stored.
    arguments = task.inputs
    if isinstance(error, str):
        return Outcome(task, status, error=masked_text(error, arguments))
    trace = traceback.TracebackException.from_exception(_without_callers(error))
    # Belfry's own messages are written to stand alone.
    summary = str(trace) if isinstance(error, BelfryError | Fail) else ""
    summary = summary or "".join(trace.format_exception_only())
    return Outcome(
        task,
        status,
        error=masked_text(summary.strip(), arguments, edge=1000),
        traceback=masked_text("".join(trace.format()), arguments),
        exception=error,
    )


def _without_callers(error: BaseException) -> BaseException:
    """It is changed in place, so that the log is spared those frames too."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_CALLERS):
        frames = frames.tb_next
    return error.with_traceback(frames or error.__traceback__)


def cancelled(task: ClaimedTask) -> Outcome:
    return Outcome(task, RunStatus.CANCELLED, error="Cancelled.")


def expired(task: ClaimedTask) -> Outcome:
    return Outcome(task, RunStatus.CANCELLED, error=EXPIRED)


def forwarded(task: ClaimedTask, message_id: str) -> Outcome:
    """Belfry will not learn how the call ends. Its result is the id that it has at the broker."""
    return Outcome(task, RunStatus.FORWARDED, codec.encode(message_id))


def not_started(task: ClaimedTask, pause: float = 0) -> Outcome:
    """It was claimed and could not start, as when a rate's window has passed. It asks again, at no cost."""
    return Outcome(task, RunStatus.POSTPONED, next_attempt=NextAttempt(pause, writes_run=False))


def without_database(task: ClaimedTask, error: Exception) -> Outcome:
    """It needs the database before its body can begin, and got no connection. That is no fault of its own."""
    logger.warning("Task %s #%s has to wait for the database: %s", task.type, task.id, error)
    return not_started(task, NO_DATABASE_SECONDS * random.uniform(0.5, 1.5))


def handed_over(task: ClaimedTask) -> Outcome:
    """It has ended at a checkpoint, at no cost. It did start in time, so it can no longer expire."""
    following = NextAttempt(0, options=msgspec.structs.replace(task.options, expires=None).to_json())
    if task.stored_headers and (known := registry.lookup(task.type)):
        following.headers = codec.encode(known.without_expiry(task.headers), "headers")
    return Outcome(task, RunStatus.POSTPONED, error=HANDED_OVER, next_attempt=following)


def postponed(task: ClaimedTask, request: Retry) -> Outcome:
    kept = {
        name: task.headers[name]
        for name in (SLOT_HEADER, PARAMS_HEADER)
        if task.slot and name in task.headers
    }
    try:
        when = checked_moment("The time of a Retry", request.when)
        data = None if request.data is None else _encoded(task, request.data)
        headers = None if request.headers is None else codec.encode({**request.headers, **kept}, "headers")
    except BelfryError as error:
        return failed(task, error)
    status, cause = RunStatus.FAILED if request.counts else RunStatus.POSTPONED, request.__cause__
    if is_final(task, request):
        return given_up(task, f"{request} No attempt is left." if cause is None else cause, status)
    outcome = given_up(task, str(request) if cause is None else cause, status)
    attempts = task.attempts + (not request.counts)
    outcome.next_attempt = NextAttempt(
        when, attempt=task.attempt + 1, attempts=attempts, data=data, headers=headers
    )
    # A Retry without a traceback was never raised. It stands for one of Celery's, which means a failure.
    outcome.is_progress = data is not None and not request.counts and request.__traceback__ is not None
    return outcome


def step_timed_out(task: ClaimedTask) -> Outcome:
    """The timeout was that of a step within the task, which counts it against that step as it goes on."""
    again = NextAttempt(0, attempt=task.attempt + 1, attempts=task.attempts + 1)
    return Outcome(task, RunStatus.POSTPONED, error="A step timed out.", next_attempt=again)


def _encoded(task: ClaimedTask, data: Mapping[str, object]) -> str:
    known = registry.lookup(task.type)
    return codec.encode(known.stored_arguments(data) if known and isinstance(data, Mapping) else data)


def crashed(task: ClaimedTask, cause: str, *, own: bool, at_once: int | None = None) -> Outcome:
    """A crash costs no attempt. It is the task's `own` if no other can have caused it.

    For a suspect, `at_once` is how many tasks its process may run from now on.
    """
    crashes = task.crashes + own
    if task.options.on_crash == "fail":
        return given_up(
            task, f"Worker lost: {cause}. It may have started, and may not be safe to repeat.", RunStatus.LOST
        )
    if crashes >= MAX_CRASHES:
        return given_up(task, f"Worker lost: {cause}, {crashes} times with this task.", RunStatus.LOST)
    outcome = given_up(task, f"Worker lost: {cause}.", RunStatus.LOST)
    outcome.next_attempt = NextAttempt(0, crashes=crashes)
    if own or at_once == 1:
        outcome.next_attempt.alone = True
    elif at_once:
        outcome.next_attempt.options = msgspec.structs.replace(task.options, per_process=at_once).to_json()
    return outcome


def left_to_others(task: ClaimedTask, why: str | None = None) -> Outcome:
    """For a task that this worker's code cannot take: it lacks the type, or there is another reason `why`.

    During a rolling deploy another worker may have newer code, so the task is offered again for a while.
    """
    grace = conf.UNKNOWN_TYPE_GRACE.value
    if grace_is_over(task):
        if why:
            return given_up(task, f"No worker's code could take this call within {grace:g} seconds: {why}")
        return given_up(task, f"No worker knew the task type {task.type!r} within {grace:g} seconds.")
    if why and not task.unknown_since:
        logger.warning("Task %s #%s is left to workers with other code: %s", task.type, task.id, why)
    waited, since = _seconds_on_offer(task), db.to_datetime(task.unknown_since or db.estimated_now())
    later = NextAttempt(min(max(waited / 4, 1), 15, grace - waited), writes_run=False, unknown_since=since)
    return Outcome(task, RunStatus.POSTPONED, error=why or "", next_attempt=later)


def grace_is_over(task: ClaimedTask) -> bool:
    """Whether a task has been `left_to_others` for so long that no worker with other code is coming."""
    return _seconds_on_offer(task) >= conf.UNKNOWN_TYPE_GRACE.value


def _seconds_on_offer(task: ClaimedTask) -> float:
    return (
        (db.estimated_now() - db.to_datetime(task.unknown_since)).total_seconds() if task.unknown_since else 0
    )


def public_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {encryption.PLACEHOLDER}"


def encrypt_outcome(outcome: Outcome) -> None:
    """It may be called twice. The result is encrypted already, since no result can show that it is."""
    task = outcome.task
    task.output = task.stored_output()
    if (following := outcome.next_attempt) and following.data is not None:
        following.data = encryption.encrypt_once(following.data)
    # An error with neither is Belfry's own, such as a timeout.
    if (outcome.exception or outcome.traceback) and not encryption.is_encrypted(outcome.traceback):
        try:
            outcome.traceback = encryption.encrypt(as_json([outcome.error, outcome.traceback]))
        except MissingKey:
            return  # Then the error came before anything was decrypted, as from importing the task's module.
        if outcome.exception is not None:
            outcome.error = public_error(outcome.exception)
