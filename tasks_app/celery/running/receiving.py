"""What a Celery worker does with a message before its tracer gets it, done for a stored call."""

import logging
from datetime import UTC, datetime
from typing import Any

from celery.app.trace import LOG_RECEIVED
from celery.utils.time import maybe_iso8601, maybe_make_aware

from tasks_app.celery import database
from tasks_app.celery.controlling import revocations
from tasks_app.celery.messages import Message
from tasks_app.core import codec
from tasks_app.core.masking import masked_text, named_json
from tasks_app.engine.gate import uniqueness
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask

_celerys_logger = logging.getLogger("celery.worker.strategy")


def receive(task: Any, claimed: ClaimedTask, message: Message) -> None:
    """Make the message ready to run. Raise `Ended` if the call has been revoked, refused or has expired."""
    _end_if_barred(task, claimed, message)
    message.decode(task.app)
    if _celerys_logger.isEnabledFor(logging.INFO):
        _log_receipt(task, claimed, message)
    if claimed.options.unique:
        _take_newest_arguments(task, claimed, message)


def _end_if_barred(task: Any, claimed: ClaimedTask, message: Message) -> None:
    headers, stored = message.headers, message.stored
    if claimed.may_be_revoked and revocations.covers(headers, claimed.token, since=stored.retried_at):
        raise outcomes.Ended(outcomes.cancelled(claimed))
    if stored.refusal:
        raise outcomes.Ended(outcomes.given_up(claimed, stored.refusal))
    if headers["expires"]:
        expires = maybe_make_aware(maybe_iso8601(headers["expires"]), task.app.timezone)  # type: ignore[arg-type]
        if expires < datetime.now(UTC):
            raise outcomes.Ended(outcomes.expired(claimed))


def _log_receipt(task: Any, claimed: ClaimedTask, message: Message) -> None:
    """Log the line that a Celery worker has for each message, with the same fields."""
    headers, arguments = message.headers, named_json(claimed.type, claimed.data)
    facts = {
        "id": str(headers["id"]),
        "name": headers["shadow"] or task.name,
        "args": masked_text(str(headers["argsrepr"]), arguments),
        "kwargs": masked_text(str(headers["kwargsrepr"]), arguments),
        "eta": maybe_iso8601(headers["eta"]),
    }
    _celerys_logger.info(LOG_RECEIVED, facts, extra={"data": facts})


def _take_newest_arguments(task: Any, claimed: ClaimedTask, message: Message) -> None:
    """The claim copied the newest call's data, which only describes a pickled body."""
    newest = database.outside_task_transaction(lambda: uniqueness.newest_absorbed(claimed.id))
    if newest and newest.data == codec.decode(claimed.data):  # Unless a retry has chosen others.
        duplicate = Message.of_row(newest)
        duplicate.decode(task.app)
        message.take_call_of(duplicate)
