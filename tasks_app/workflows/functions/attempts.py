"""Running one step of a function: its timeout, its transaction, and whether another attempt follows."""

import inspect
import logging
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, NoReturn

import msgspec
from asgiref.sync import async_to_sync
from django.db import transaction

from tasks_app.core import codec, retries
from tasks_app.core.masking import masked_text, named_json
from tasks_app.core.options import TaskOptions
from tasks_app.core.step_timeouts import set_timeout
from tasks_app.engine import db_errors, outcomes
from tasks_app.exceptions import InvalidInput, Retry
from tasks_app.workflows.functions.replay import Replay
from tasks_app.workflows.recorded import Record, Status

logger = logging.getLogger("belfry")


def carry_out(replay: Replay, record: Record, options: TaskOptions, body: Callable[[], object]) -> None:
    """Give the record its answer, or unwind the function until the step's next attempt is due."""
    if record.status == Status.FATAL:
        record.attempts = 0  # The run has been resumed.
    if record.status == Status.STARTED and record.task_id == replay.task.id:
        # A timeout gives the function's task a new attempt, and a crash does not.
        if record.task_attempt != replay.task.attempt:
            return _count_failure(
                replay, record, options, "TimeoutError", f"Timed out after {record.duration:g} s."
            )
        if options.on_crash == "fail":
            record.attempts += 1
            return _give_up(
                replay, record, "WorkerLost", "It may have started, and may not be safe to repeat."
            )
    # Most steps need no record of their start, and so cost one write.
    if options.timeout or options.on_crash == "fail" or record.has_undo:
        record.duration = options.timeout or 0
        replay.save(record, Status.STARTED)
        replay.stop_if_cancelled()
    return _attempt(replay, record, options, body)


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a plain or an `async` function to its end."""
    result = function(*args, **kwargs)
    return async_to_sync(_awaited)(result) if inspect.iscoroutine(result) else result


async def _awaited(coroutine: Any) -> Any:
    return await coroutine


def _attempt(replay: Replay, record: Record, options: TaskOptions, body: Callable[[], object]) -> None:
    began, has_returned, attempts_before = time.monotonic(), False, record.attempts
    try:
        with transaction.atomic() if options.atomic else nullcontext():
            result = _within_timeout(replay, options.timeout, body)
            has_returned, record.duration = True, time.monotonic() - began
            record.result, record.attempts = _encoded(result), attempts_before + 1
            record.error_name = record.error = record.traceback = ""
            replay.save(record, Status.SUCCEEDED)
    except Exception as error:
        record.result, record.attempts, record.duration = None, attempts_before, time.monotonic() - began
        if db_errors.is_transient(error) and (has_returned or (options.atomic and _is_outage(error))):
            # Its writes and its record were committed together or not at all. The next pass finds out which.
            replay.unwind(outcomes.without_database(replay.task, error))
        _failed(replay, record, options, error, has_returned=has_returned)


def _is_outage(error: Exception) -> bool:
    return db_errors.meaning(error) is db_errors.Meaning.OUTAGE


def _within_timeout(replay: Replay, timeout: float | None, body: Callable[[], object]) -> object:
    if not timeout:
        return body()
    deadline = time.monotonic() + timeout
    set_timeout.get()(timeout)
    try:
        return body()
    finally:
        set_timeout.get()(None)
        # Upkeep may have seen the deadline pass just before it was lifted, and its order to stop may still be
        # on its way. If the function went on, that would strike the next step.
        if time.monotonic() > deadline:
            replay.unwind(outcomes.step_timed_out(replay.task))


def _encoded(result: object) -> str | None:
    """The step's work is done, so a result that JSON merely changes, such as a tuple, is kept."""
    with suppress(TypeError, ValueError, RecursionError, msgspec.MsgspecError):
        result = codec.decode(msgspec.json.encode(result))
    return None if result is None else codec.encode(result, "result")


def _failed(
    replay: Replay, record: Record, options: TaskOptions, error: Exception, *, has_returned: bool
) -> None:
    if isinstance(error, Retry) and error.data is not None:
        error, has_returned = (
            InvalidInput("A step's Retry takes no data. Write a loop in the workflow."),
            True,
        )
    if isinstance(error, Retry) and not error.counts:
        _pause(replay, record, error.when, f"The step {record.name!r} asked to run again.")
    record.traceback = outcomes.given_up(replay.task, error).traceback
    text = masked_text(str(error), named_json(replay.task.type, replay.task.data), edge=1000)
    if has_returned or not (isinstance(error, Retry) or retries.is_retried(error, options.retry_on)):
        record.attempts += 1
        _give_up(replay, record, type(error).__name__, text)
    else:
        when = error.when if isinstance(error, Retry) else None
        _count_failure(replay, record, options, type(error).__name__, text, when)


def _count_failure(
    replay: Replay, record: Record, options: TaskOptions, name: str, text: str, when: Any = None
) -> None:
    record.attempts += 1
    if record.attempts >= options.attempts:
        _give_up(replay, record, name, text)
        return
    record.error_name, record.error = name, text
    if when is None:
        when = retries.pause(record.attempts, options.backoff, options.max_backoff)
    reason = f"Attempt {record.attempts} at the step {record.name!r} failed: {name}: {text}"
    logger.warning("%s", reason)
    _pause(replay, record, when, reason)


def _give_up(replay: Replay, record: Record, name: str, text: str) -> None:
    record.error_name, record.error = name, text
    replay.save(record, Status.FAILED)


def _pause(replay: Replay, record: Record, when: Any, reason: str) -> NoReturn:
    replay.save(record, Status.RETRYING)
    outcome = outcomes.postponed(replay.task, Retry(when))
    if outcome.next_attempt:
        outcome.error = reason
    replay.unwind(outcome)
