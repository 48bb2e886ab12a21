"""What follows the commit of outcomes: signals, events and lines in the log. No guarantee rests on it."""

import logging

from tasks_app import signals
from tasks_app.core import codec, encryption, masking
from tasks_app.engine import hooks
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import MissingKey
from tasks_app.models import RunStatus
from tasks_app.models.runs import FAILURES

FAILURE_LINE = "Task %s #%s failed: %s"

logger = logging.getLogger("belfry")


def announce(recorded: list[Outcome]) -> None:
    for announcer in hooks.after_settling:
        announcer(recorded)
    for outcome in recorded:
        task = outcome.task
        if outcome.error and outcome.status in FAILURES:
            if not task.failed_as_expected:
                _log_failure(outcome)
            signals.task_failed.send_robust(
                task.type,
                task_id=task.id,
                attempt=task.attempt,
                error=outcome.error,
                exception=outcome.exception,
                final=not outcome.next_attempt,
            )
        elif signals.task_succeeded.receivers and outcome.status is RunStatus.SUCCEEDED:
            result = outcome.result and _result_for_receivers(outcome)
            signals.task_succeeded.send_robust(
                task.type, task_id=task.id, attempt=task.attempt, result=result
            )
        outcome.exception = None  # Its frames hold the task's variables, and often this outcome.


def _result_for_receivers(outcome: Outcome) -> object:
    """A process that rescues a task may lack its key."""
    result = codec.decode(outcome.result or "null")
    try:
        return encryption.decrypt_value(result) if outcome.task.options.encrypt else result
    except MissingKey:
        return None


def _log_failure(outcome: Outcome) -> None:
    task = outcome.task
    if task.options.encrypt:
        logger.warning(FAILURE_LINE, task.type, task.id, outcome.error)
        return
    # A handler would write the exception out whole, with any secret that was masked or cut away.
    if outcome.exception is not None and masking.is_untouched(outcome.traceback):
        logger.warning(FAILURE_LINE, task.type, task.id, outcome.error, exc_info=outcome.exception)
    else:
        logger.warning(FAILURE_LINE, task.type, task.id, outcome.traceback or outcome.error)
