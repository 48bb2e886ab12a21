"""Turning Celery's retry, which is a new message, into the next attempt of the same stored task."""

from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from celery import exceptions
from celery.utils.time import maybe_make_aware

from tasks_app.celery.messages import HEADER, Message
from tasks_app.core import codec
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import Retry
from tasks_app.models import RunStatus


def outcome_of_retry(claimed: ClaimedTask, message: Message, call: NewTask, error: Any) -> outcomes.Outcome:
    """A retry keeps its row, and all that Belfry's own options and middleware gave it."""
    is_retry = isinstance(error, exceptions.Retry)
    when = time_of(error) if is_retry else call.run_after or timedelta(0)
    headers = {**claimed.headers, **call.headers}
    kept = {name: getattr(message.stored, name) for name in ("canvas_id", "retried_at")}
    headers[HEADER] = {**headers[HEADER], **{name: value for name, value in kept.items() if value}}
    request = Retry(when, data=codec.decode(call.data), headers=headers)
    request.__cause__ = error.exc if is_retry else error
    outcome = outcomes.postponed(claimed, request)
    if following := outcome.next_attempt:
        if request.__cause__ is not None:
            # The attempt raised, as under `autoretry_for`. Celery counts and logs its retries itself.
            outcome.status, claimed.failed_as_expected = RunStatus.FAILED, True
        changed = {name: getattr(call.options, name) for name in ("queue", "priority", "timeout")}
        following.queue, following.priority = call.options.queue, call.options.priority
        following.options = msgspec.structs.replace(claimed.options, **changed).to_json()
    return outcome


def time_of(retry: Any) -> datetime | timedelta:
    """A countdown goes by the database's clock."""
    if isinstance(retry.when, datetime):
        return maybe_make_aware(retry.when, UTC)
    return (
        datetime.fromisoformat(retry.when)
        if isinstance(retry.when, str)
        else timedelta(seconds=retry.when or 0)
    )
