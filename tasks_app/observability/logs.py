"""Keeping what a task logs with its attempt, and naming the task in the worker's own log.

Both are filters on the project's handlers, so they follow its levels and cost nothing until a line is logged.
"""

import logging
from contextlib import suppress
from datetime import UTC, datetime

from celery.app.log import TaskFormatter

from tasks_app.api.context import running
from tasks_app.core import encryption, log_context, logging_internals, masking

CELERYS_ENDINGS = "celery.app.trace"
# Celery's lines for a task's start and end name it already, and tell nothing that its record does not.
CELERYS_OWN = (CELERYS_ENDINGS, "celery.worker.strategy")
# So do its lines about a time limit or a lost worker, which another task may be logging in that one's place.
NAMED_BY_CELERY = (*CELERYS_OWN, "celery.worker.request")

_formatter = logging.Formatter()


def watch_handlers(*, name_tasks: bool) -> None:
    """Call it before tasks run, and again from time to time, since handlers come and go."""
    for handler in logging_internals.handlers():
        handler.addFilter(_keep)
        if name_tasks:
            has_own_place = isinstance(handler.formatter, TaskFormatter)
            handler.addFilter(_add_fields if has_own_place else _add_fields_and_prefix)


def _mask_celerys_error(record: logging.LogRecord) -> bool:
    """Celery's line for an ending quotes the exception or the result, which may repeat the task's secrets."""
    if (task := running.get()) and isinstance(facts := record.args, dict):
        quoting = facts.keys() & {"exc", "return_value", "traceback", "args", "kwargs"}
        if task.options.encrypt:
            facts.update(dict.fromkeys(quoting, encryption.PLACEHOLDER))
            record.exc_info = record.exc_text = None
            return True
        arguments = task.inputs
        for name in quoting:
            facts[name] = masking.masked_text(str(facts[name]), arguments)
        if record.exc_info and not masking.is_untouched(traceback := facts.get("traceback", "")):
            record.exc_info, record.exc_text = None, traceback
    return True


logging.getLogger(CELERYS_ENDINGS).addFilter(_mask_celerys_error)


def _keep(record: logging.LogRecord) -> bool:
    if (
        (task := running.get())
        and record.name not in CELERYS_OWN
        and log_context.is_first_sight(record, "_kept")
    ):
        with suppress(Exception):  # A filter's error would reach whoever logs. The handler reports it.
            task.add_to_log(_line(record))
            _mask(record, task.inputs)
    return True


def _mask(record: logging.LogRecord, arguments: str) -> None:
    """The worker's log must not show what the task's record masks. Other lines stay as they are."""
    if isinstance(record.msg, dict):  # A structured logger's formatter needs it to stay one.
        texts = {key: value for key, value in record.msg.items() if type(value) in (str, int)}
        if (shown := masking.masked_value(texts, arguments)) != texts:
            record.msg = {**record.msg, **shown}
    elif masking.MASK in (line := masking.masked_text(record.getMessage(), arguments)):
        record.msg, record.args = line, ()
    if record.exc_info and record.exc_info[0]:
        traceback = masking.masked_text(_formatter.formatException(record.exc_info), arguments)
        if masking.MASK in traceback:
            record.exc_info, record.exc_text = None, traceback


def _line(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
    line = f"{moment.removesuffix('+00:00')}Z {record.levelname} {record.name}: {record.getMessage()}"
    if record.exc_info and record.exc_info[0]:
        line += "\n" + _formatter.formatException(record.exc_info)
    return f"{line}\n{record.stack_info}" if record.stack_info else line


def _add_fields(record: logging.LogRecord) -> bool:
    """They have the names that Celery's format for tasks uses."""
    if task := running.get():
        vars(record).setdefault("task_name", task.type)
        vars(record).setdefault("task_id", task.id)
    return True


def _add_fields_and_prefix(record: logging.LogRecord) -> bool:
    if (
        (task := running.get())
        and record.name not in NAMED_BY_CELERY
        and log_context.is_first_sight(record, "_named")
    ):
        _add_fields(record)
        with suppress(Exception):
            log_context.prepend(record, {"task": task.type, "task_id": task.id})
    return True
