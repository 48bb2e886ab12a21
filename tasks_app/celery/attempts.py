"""One attempt at a Celery task: its message in Celery's own tracer, and what came of it as an outcome."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, NoReturn

import msgspec
from billiard.einfo import ExceptionInfo
from celery import exceptions, signals
from celery.app.trace import LOG_RECEIVED
from celery.utils.imports import symbol_by_name
from celery.utils.nodenames import gethostname
from celery.utils.time import maybe_iso8601, maybe_make_aware
from django.db import connection

from tasks_app.celery import database
from tasks_app.celery.calling.collecting import SuccessorCollector, current_collector
from tasks_app.celery.canvases import repaired
from tasks_app.celery.canvases.recording import Recorder
from tasks_app.celery.controlling import revocations
from tasks_app.celery.messages import HEADER, Message, described_result
from tasks_app.celery.results import redis_outages
from tasks_app.celery.running.soft_limits import soft_time_limit
from tasks_app.core import celery_internals, codec
from tasks_app.core.masking import masked_text, named_json
from tasks_app.engine.enqueueing.enqueue import enqueue_before_settling
from tasks_app.engine.gate import uniqueness
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import Fail, Retry
from tasks_app.models import RunStatus
from tasks_app.models.tasks import BATCH

PAUSE_AFTER_REJECT = timedelta(seconds=1)
USUAL_REQUEST = "celery.worker.request:Request"
NOTHING_STORED = "{}"
TELL_CELERY = "belfry.tell_celery"  # The task for the endings that no attempt has seen.

_celerys_logger = logging.getLogger("celery.worker.strategy")


@dataclass
class WorkerSettings:
    hostname: str = field(default_factory=gethostname)
    time_limit: float | None = None
    soft_time_limit: float | None = None
    consumer: Any = None


this_worker = WorkerSettings()
current: ContextVar["Attempt | None"] = ContextVar("attempt", default=None)


class Report(msgspec.Struct, omit_defaults=True):
    """What an attempt gave the `belfry` result backend. It is stored with the run, as its external result."""

    state: str | None = None
    meta: str | None = None  # As the result serializer wrote it.
    is_result: bool = False  # Or else the result is ignored, and only a chord gets it.
    chord: str | None = None
    position: int | None = None
    is_unsent: bool = False  # It is for the project's own backend, which was down.


class Attempt(SuccessorCollector):
    """It holds the calls that its ending sends. Those of the task's own code are stored at once."""

    in_body = body_is_over = False
    is_ending = False  # From the end of the body until the result backend has been told.
    is_in_backend = False  # While it is being told, when it may send a chord's body or errbacks.
    report: Report | None = None

    def __init__(self, task: Any, claimed: ClaimedTask, message: Message) -> None:
        super().__init__(message, claimed.owner_id if claimed.owner_kind == BATCH else None)
        self.task, self.claimed, self.message = task, claimed, message
        self.id = str(message.headers["id"])
        self._retry: NewTask | None = None
        self._decided: outcomes.Outcome | None = None

    def run(self, get_trace: Callable[[], Callable[..., Any]]) -> Any:
        """Return the result for the history, or raise what ends the attempt otherwise."""
        task, message = self.task, self.message
        self._refuse_if_barred()
        message.decode(task.app)
        if _celerys_logger.isEnabledFor(logging.INFO):
            self._log_receipt()
        if self.claimed.options.unique:
            self._take_newest_arguments()
        args, kwargs, canvas = message.payload
        if (sizes := message.headers.get(redis_outages.CHORD_SIZES)) or canvas.get("chord"):
            redis_outages.prepare_for_member(task.backend, sizes)
        if canvas.get("chain") or self.claimed.options.atomic:
            # The recorder must see the chain before the task can change it. And on SQLite, an atomic task
            # that fails would roll back what its errbacks refer to.
            self.recorder.shared.may_add = not (self.claimed.options.atomic and connection.vendor == "sqlite")
        request = message.request(this_worker.hostname)
        if not message.was_published:
            _know_queue(task.app, message.delivery_info["routing_key"])
        is_followed = task.Request != USUAL_REQUEST or signals.task_received.receivers
        if is_followed:
            signals.task_received.send(sender=this_worker.consumer, request=self.request)
            request = {**self.request.request_dict, **canvas, "is_eager": False}
            self.request.on_accepted(os.getpid(), time.monotonic())
        outer, outer_collector = current.set(self), current_collector.set(self)
        try:
            trace = self._in_soft_limit(get_trace())
            result, trouble, runtime, shown = trace(message.headers["id"], args, kwargs, request)
            error = trouble.retval if trouble else None
            if is_followed or isinstance(error, exceptions.Reject):
                self.request.on_success((1, result, runtime) if trouble else (0, shown, runtime))
        except exceptions.Reject as rejection:  # From a hook.
            result, error = None, rejection
            self.request.on_failure(ExceptionInfo())
        finally:
            current.reset(outer)
            current_collector.reset(outer_collector)
        self.claimed.sends = self.release()
        if self.report:
            self.claimed.external_result = msgspec.json.encode(self.report).decode()
        elif error is not None:
            self.claimed.external_result = NOTHING_STORED
        if error is None and self._retry is None:
            return described_result(result)
        return self._end(error)

    @cached_property
    def request(self) -> Any:
        return worker_request(self.task, self.message)

    def continues(self, headers: Mapping[str, Any]) -> bool:
        return bool(
            str(headers["id"]) == self.id and headers.get("retries", 0) > self.message.headers["retries"]
        )

    def claims(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> bool:
        """What the task's own code sends is a new canvas, unless it replaces the task or joins its chord."""
        joins_chord = bool(canvas.get("chord")) and headers.get("group") == self.message.headers["group"]
        follows = self.is_ending or self.is_in_backend
        return follows or joins_chord or self._is_replaced_by(headers) or self.continues(headers)

    def recorder_for(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> Recorder | None:
        if self.continues(headers) and not self.message.stored.canvas_id:
            return None  # A retry keeps its row, so it cannot begin a canvas.
        # A chord's body is on record already, so any new part that the backend sends is an errback.
        self.recorder.is_sending_errbacks = self.is_in_backend
        return self.recorder

    def _is_replaced_by(self, headers: Mapping[str, Any]) -> bool:
        return bool(headers.get("replaced_task_nesting", 0) > self.message.headers["replaced_task_nesting"])

    def take(self, call: NewTask, headers: Mapping[str, Any]) -> bool:
        if self._retry is None and self.continues(headers):
            self._retry = call
            return True
        return (self.is_ending or self._is_replaced_by(headers)) and super().take(call, headers)

    def withdraw_retry(self, error: Exception) -> Fail | Retry | None:
        """`autoretry_for=(Exception,)` also catches what steers a task. Return that, and drop its retry."""
        if self._retry and isinstance(error, exceptions.Retry) and isinstance(error.exc, Fail | Retry):
            self._retry = None
            return error.exc
        return None

    def consider_retry(self, error: Exception) -> None:
        """An error that Belfry's own options will try again is, to Celery, a retry and not yet a failure."""
        if isinstance(error, Retry):
            outcome = outcomes.postponed(self.claimed, error)
        elif self.claimed.attempt < self.claimed.attempts and not isinstance(error, exceptions.TaskPredicate):
            outcome = outcomes.failed(self.claimed, error)
        else:
            return
        if outcome.next_attempt:
            self._decided = outcome
            raise exceptions.Retry(exc=error)

    def commit_links(self) -> None:
        """Store the held calls now, with the note that a repeat of this task must not send them again."""
        headers = self.claimed.headers
        headers[HEADER] = {**headers.get(HEADER, {}), "links_sent": True}
        calls = self.release()
        # An atomic task's links commit with its writes.
        act = (
            database.in_callers_transaction
            if self.claimed.options.atomic
            else database.outside_task_transaction
        )
        act(lambda: enqueue_before_settling(self.claimed, calls, headers))

    @contextmanager
    def telling_backend(self) -> Iterator[None]:
        self.is_in_backend = True
        try:
            yield
        finally:
            self.is_in_backend = self.is_ending = False

    def is_in_repaired_chord(self, backend: Any, request: Any) -> bool:
        """Another backend must not count the members of such a chord. Belfry's own may, and to no effect."""
        stored = self.message.stored
        if not (stored.canvas_id and request and request.chord) or is_belfry_backend(backend):
            return False
        return repaired.is_repaired(str(request.group), must_know=bool(stored.retried_at))

    def _log_receipt(self) -> None:
        """Log the line that a Celery worker has for each message, with the same fields."""
        headers, arguments = self.message.headers, named_json(self.claimed.type, self.claimed.data)
        facts = {
            "id": self.id,
            "name": headers["shadow"] or self.task.name,
            "args": masked_text(str(headers["argsrepr"]), arguments),
            "kwargs": masked_text(str(headers["kwargsrepr"]), arguments),
            "eta": maybe_iso8601(headers["eta"]),
        }
        _celerys_logger.info(LOG_RECEIVED, facts, extra={"data": facts})

    def _refuse_if_barred(self) -> None:
        headers, stored = self.message.headers, self.message.stored
        if self.claimed.may_be_revoked and revocations.covers(
            headers, self.claimed.token, since=stored.retried_at
        ):
            raise outcomes.Ended(outcomes.cancelled(self.claimed))
        if stored.refusal:
            raise outcomes.Ended(outcomes.given_up(self.claimed, stored.refusal))
        if headers["expires"]:
            expires = maybe_make_aware(maybe_iso8601(headers["expires"]), self.task.app.timezone)  # type: ignore[arg-type]
            if expires < datetime.now(UTC):
                raise outcomes.Ended(outcomes.expired(self.claimed))

    def _take_newest_arguments(self) -> None:
        """The claim copied the newest call's data, which only describes a pickled body."""
        newest = database.outside_task_transaction(lambda: uniqueness.newest_absorbed(self.claimed.id))
        if newest and newest.data == codec.decode(self.claimed.data):  # Unless a retry has chosen others.
            twin = Message.of_row(newest)
            twin.decode(self.task.app)
            self.message.take_call_of(twin)

    def _in_soft_limit(self, trace: Callable[..., Any]) -> Callable[..., Any]:
        given = (self.message.headers["timelimit"] or (None, None))[1]
        if seconds := given or self.task.soft_time_limit or this_worker.soft_time_limit:
            return soft_time_limit(seconds, lambda: self.request.on_timeout(True, seconds))(trace)
        return trace

    def _end(self, error: Any) -> None:
        if self._retry:
            self._postpone(self._retry, error)
        if isinstance(error, exceptions.Retry):
            if self._decided:
                raise outcomes.Ended(self._decided)
            if getattr(error, "sig", None):
                raise outcomes.Ended(outcomes.forwarded(self.claimed, self.id))
            raise Retry(_delay(error)) from error.exc
        if isinstance(error, exceptions.Reject) and getattr(error, "requeue", False):
            raise Retry(PAUSE_AFTER_REJECT) from error
        if not isinstance(error, exceptions.Ignore):
            outcome = outcomes.given_up(self.claimed, error)
            if self.task.throws and isinstance(error, self.task.throws):
                self.claimed.failed_as_expected, outcome.traceback = True, ""
            raise outcomes.Ended(outcome)

    def _postpone(self, call: NewTask, error: Any) -> NoReturn:
        """A retry keeps its row, and all that Belfry's own options and middleware gave it."""
        is_retry = isinstance(error, exceptions.Retry)
        when = _delay(error) if is_retry else call.run_after or timedelta(0)
        headers = {**self.claimed.headers, **call.headers}
        kept = {name: getattr(self.message.stored, name) for name in ("canvas_id", "retried_at")}
        headers[HEADER] = {**headers[HEADER], **{name: value for name, value in kept.items() if value}}
        request = Retry(when, data=codec.decode(call.data), headers=headers)
        request.__cause__ = error.exc if is_retry else error
        outcome = outcomes.postponed(self.claimed, request)
        if following := outcome.next_attempt:
            if request.__cause__ is not None:
                # The attempt raised, as under `autoretry_for`. Celery counts and logs its retries itself.
                outcome.status, self.claimed.failed_as_expected = RunStatus.FAILED, True
            changed = {name: getattr(call.options, name) for name in ("queue", "priority", "timeout")}
            following.queue, following.priority = call.options.queue, call.options.priority
            following.options = msgspec.structs.replace(self.claimed.options, **changed).to_json()
        raise outcomes.Ended(outcome)


def _know_queue(app: Any, queue: str) -> None:
    """Or Celery might refuse to send a retry there."""
    if queue not in app.amqp.queues:
        app.amqp.queues.add(queue)


def worker_request(task: Any, message: Message, **options: Any) -> Any:
    """Return the task's `Request`, which in a Celery worker follows a message from outside the pool."""
    kind = symbol_by_name(task.Request)
    return kind(message, app=task.app, task=task, hostname=this_worker.hostname, **options)


def _delay(retry: Any) -> datetime | timedelta:
    """A countdown goes by the database's clock."""
    if isinstance(retry.when, datetime):
        return maybe_make_aware(retry.when, UTC)
    return (
        datetime.fromisoformat(retry.when)
        if isinstance(retry.when, str)
        else timedelta(seconds=retry.when or 0)
    )


def is_belfry_backend(backend: Any) -> bool:
    return isinstance(backend, celery_internals.ResultStore)
