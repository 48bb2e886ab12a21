"""Running one step of a function: its timeout, its transaction, and whether another attempt follows."""

import datetime
import inspect
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn
from uuid import UUID

import msgspec
from django.db import transaction
from kombu.utils import json as celery_json

from tasks_app.core import codec, encryption, retries
from tasks_app.core.annotated import AnnotatedTaskType
from tasks_app.core.masking import masked_text
from tasks_app.core.options import TaskOptions
from tasks_app.core.step_runner import step_runner
from tasks_app.engine.database import db_errors
from tasks_app.engine.tasks import outcomes
from tasks_app.exceptions import InvalidInput, Retry
from tasks_app.models import RunStatus
from tasks_app.workflows.functions.replay import Replay
from tasks_app.workflows.recorded import Kind, Record, Status

_TAGGED = (datetime.datetime, datetime.date, datetime.time, Decimal, UUID, bytes)

logger = logging.getLogger("belfry")


class Call(NamedTuple):
    """A step's function with its arguments."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def encoded_result(self, result: object) -> str | None:
        """The step's work is done, so a result that JSON merely changes, such as a tuple, is kept.

        What would come back as text gets Celery's tags, or twice a price of 1.50 would be "1.501.50".
        """
        if typed := self._result_type():
            result = typed.stored_result(result)
        with suppress(TypeError, ValueError, RecursionError, msgspec.MsgspecError):
            plain = msgspec.to_builtins(result, builtin_types=_TAGGED, str_keys=True)
            result = json.loads(celery_json.dumps(plain))
        return None if result is None else codec.encode(result, "result")

    def result_in(self, stored: object) -> Any:
        result = codec.untagged(stored)
        return typed.result_in(result) if (typed := self._result_type()) else result

    def arguments_json(self) -> str:
        """The arguments by name, as far as JSON can hold them."""
        arguments, parts = dict(self.kwargs), []
        if self.args:
            with suppress(TypeError, ValueError):  # Some functions have no signature.
                arguments |= inspect.signature(self.function).bind_partial(*self.args).arguments
        for name, value in arguments.items():
            with suppress(TypeError, ValueError, RecursionError):
                parts.append(msgspec.json.encode({name: value}, enc_hook=lambda unknown: None).decode())
        return f"[{','.join(parts)}]"

    def _result_type(self) -> AnnotatedTaskType | None:
        is_annotated = "return" in getattr(self.function, "__annotations__", ())
        return _annotated_type(self.function) if is_annotated else None


@lru_cache(maxsize=1024)
def _annotated_type(function: Callable[..., Any]) -> AnnotatedTaskType:
    return AnnotatedTaskType("step", function, TaskOptions())


def carry_out(replay: Replay, record: Record, options: TaskOptions, call: Call) -> None:
    """Give the record its answer, or unwind the function until the step's next attempt is due."""
    if record.status == Status.FATAL:
        record.attempts = 0  # The run has been resumed.
    if record.status == Status.STARTED and record.task_id == replay.task.id:
        # A timeout gives the function's task a new attempt, and a crash does not.
        if record.duration and record.task_attempt != replay.task.attempt:
            return _count_failure(
                replay, record, options, "TimeoutError", f"Timed out after {record.duration:g} s."
            )
        if options.on_crash == "fail":
            record.attempts += 1
            return _give_up(
                replay, record, "WorkerLost", "It may have started, and may not be safe to repeat."
            )
    timeout = step_runner.get().timeout_of(options)
    # Most steps need no record of their start, and so cost one write.
    if timeout or options.on_crash == "fail" or record.has_undo:
        record.duration = timeout or 0
        replay.save(record, Status.STARTED)
        replay.stop_if_cancelled()
    return _attempt(replay, record, options, call, timeout)


def _attempt(replay: Replay, record: Record, options: TaskOptions, call: Call, timeout: float | None) -> None:
    replay.task.note_step_arguments(call.arguments_json())
    began, has_returned, attempts_before = time.monotonic(), False, record.attempts
    try:
        with transaction.atomic() if options.atomic else nullcontext():
            result = _within_timeout(replay, timeout, partial(call.function, *call.args, **call.kwargs))
            has_returned, record.duration = True, time.monotonic() - began
            # Nobody reads an undo's result, so a refund must not fail because it returns an SDK's object.
            record.result = None if record.kind == Kind.UNDO else call.encoded_result(result)
            record.attempts = attempts_before + 1
            record.error_name = record.error = record.traceback = ""
            replay.save(record, Status.SUCCEEDED)
    except Exception as error:
        record.result, record.attempts, record.duration = None, attempts_before, time.monotonic() - began
        if db_errors.is_transient(error) and (has_returned or (options.atomic and _is_outage(error))):
            # Its writes and its record were committed together or not at all. The next pass finds out which.
            replay.unwind(outcomes.without_database(replay.task, error))
        _failed(replay, record, options, error, may_repeat=not has_returned)


def _is_outage(error: Exception) -> bool:
    return db_errors.meaning(error) is db_errors.Meaning.OUTAGE


def _within_timeout(replay: Replay, timeout: float | None, body: Callable[[], object]) -> object:
    runner = step_runner.get()
    if not timeout:
        return runner.call(body)
    deadline = time.monotonic() + timeout
    runner.set_timeout(timeout)
    try:
        return runner.call(body)
    finally:
        runner.set_timeout(None)
        # Upkeep may have seen the deadline pass just before it was lifted, and its order to stop may still be
        # on its way. If the function went on, that would strike the next step.
        if time.monotonic() > deadline:
            replay.unwind(outcomes.step_timed_out(replay.task))


def _failed(
    replay: Replay, record: Record, options: TaskOptions, error: Exception, *, may_repeat: bool
) -> None:
    if isinstance(error, Retry) and error.data is not None:
        error, may_repeat = InvalidInput("A step's Retry takes no data. Write a loop in the workflow."), False
    if isinstance(error, Retry) and not error.counts:
        _pause(replay, record, error.when, f"The step {record.name!r} asked to run again.")
    record.traceback = outcomes.given_up(replay.task, error).traceback
    text = masked_text(str(error), replay.task.inputs, edge=1000)
    if may_repeat and (isinstance(error, Retry) or retries.is_retried(error, options.retry_on)):
        when = error.when if isinstance(error, Retry) else None
        _count_failure(replay, record, options, type(error).__name__, text, when)
    else:
        record.attempts += 1
        _give_up(replay, record, type(error).__name__, text)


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
    if replay.task.options.encrypt:
        text = encryption.PLACEHOLDER
    reason = f"Attempt {record.attempts} at the step {record.name!r} failed: {name}: {text}"
    logger.warning("%s", reason)
    _pause(replay, record, when, reason, has_failed=True)


def _give_up(replay: Replay, record: Record, name: str, text: str) -> None:
    record.error_name, record.error = name, text
    replay.save(record, Status.FAILED)


def _pause(replay: Replay, record: Record, when: Any, reason: str, *, has_failed: bool = False) -> NoReturn:
    replay.save(record, Status.RETRYING)
    outcome = outcomes.postponed(replay.task, Retry(when))
    if outcome.next_attempt:
        outcome.error = reason
        if has_failed:  # That costs the function's task no attempt, and is in the log already.
            outcome.status, replay.task.failed_as_expected = RunStatus.FAILED, True
    replay.unwind(outcome)
