"""One attempt at a Celery task: its message in Celery's own tracer, and what came of it as an outcome."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cached_property
from typing import Any

import msgspec
from billiard.einfo import ExceptionInfo
from celery import exceptions, signals
from django.db import connection

from tasks_app.celery import database
from tasks_app.celery.calling.collecting import SuccessorCollector, current_collector
from tasks_app.celery.canvases import repaired
from tasks_app.celery.canvases.recording import Recorder
from tasks_app.celery.messages import HEADER, Message, described_result
from tasks_app.celery.results import redis_outages
from tasks_app.celery.results.reports import NOTHING_STORED, Report, is_belfry_backend
from tasks_app.celery.running import retries
from tasks_app.celery.running.receiving import receive
from tasks_app.celery.running.soft_limits import soft_time_limit
from tasks_app.celery.running.worker_settings import this_worker, worker_request
from tasks_app.core import codec
from tasks_app.engine.enqueueing.enqueue import enqueue_before_settling
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.exceptions import Fail, Retry
from tasks_app.models.tasks import BATCH

REPLACED = ("Replaced by new task",)  # All that tells the `Ignore` of `Task.replace` from any other.
PAUSE_AFTER_REJECT = timedelta(seconds=1)
USUAL_REQUEST = "celery.worker.request:Request"


current: ContextVar["Attempt | None"] = ContextVar("attempt", default=None)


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
        receive(task, self.claimed, message)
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
        # Celery's `Request` is slow to make, so there is one only if the project's code would see it.
        needs_request = task.Request != USUAL_REQUEST or signals.task_received.receivers
        if needs_request:
            signals.task_received.send(sender=this_worker.consumer, request=self.request)
            request = {**self.request.request_dict, **canvas, "is_eager": False}
            self.request.on_accepted(os.getpid(), time.monotonic())
        outer, outer_collector = current.set(self), current_collector.set(self)
        try:
            trace = self._in_soft_limit(get_trace())
            result, trouble, runtime, shown = trace(message.headers["id"], args, kwargs, request)
            error = trouble.retval if trouble else None
            if needs_request or isinstance(error, exceptions.Reject):
                self.request.on_success((1, result, runtime) if trouble else (0, shown, runtime))
        except exceptions.Reject as rejection:  # From a hook.
            result, error = None, rejection
            self.request.on_failure(ExceptionInfo())
        finally:
            current.reset(outer)
            current_collector.reset(outer_collector)
        self.claimed.sends = self.pop_calls()
        if self.report:
            self.claimed.external_result = msgspec.json.encode(self.report).decode()
        elif error is not None:
            self.claimed.external_result = NOTHING_STORED
        if error is None and self._retry is None:
            return described_result(result, is_ignored=self.task.ignore_result)
        if isinstance(error, exceptions.Ignore) and error.args == REPLACED and not self.task.ignore_result:
            return {codec.REPLACED_KEY: self.id}
        return self._raise_outcome(error)

    @cached_property
    def request(self) -> Any:
        return worker_request(self.task, self.message)

    def continues(self, headers: Mapping[str, Any]) -> bool:
        return bool(
            str(headers["id"]) == self.id and headers.get("retries", 0) > self.message.headers["retries"]
        )

    def decides_canvas_of(self, headers: Mapping[str, Any], canvas: Mapping[str, Any]) -> bool:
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

    def commit_links(self) -> bool:
        """Store the collected calls now, with the note that a repeat of this task must not send them again.

        Return False, and store nothing, if the task has been rescued meanwhile.
        """
        headers = self.claimed.headers
        headers[HEADER] = {**headers.get(HEADER, {}), "links_sent": True}
        calls = self.pop_calls()
        # An atomic task's links commit with its writes.
        act = (
            database.in_callers_transaction
            if self.claimed.options.atomic
            else database.outside_task_transaction
        )
        return act(lambda: enqueue_before_settling(self.claimed, calls, headers))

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

    def _in_soft_limit(self, trace: Callable[..., Any]) -> Callable[..., Any]:
        given = (self.message.headers["timelimit"] or (None, None))[1]
        if seconds := given or self.task.soft_time_limit or this_worker.soft_time_limit:
            return soft_time_limit(seconds, lambda: self.request.on_timeout(True, seconds))(trace)
        return trace

    def _raise_outcome(self, error: Any) -> None:
        """Raise what Celery's error or retry means for the stored task. `Ignore` counts as a success."""
        if self._retry:
            raise outcomes.Ended(retries.outcome_of_retry(self.claimed, self.message, self._retry, error))
        if isinstance(error, exceptions.Retry):
            if self._decided:
                raise outcomes.Ended(self._decided)
            if getattr(error, "sig", None):
                raise outcomes.Ended(outcomes.forwarded(self.claimed, self.id))
            raise Retry(retries.time_of(error)) from error.exc
        if isinstance(error, exceptions.Reject) and getattr(error, "requeue", False):
            raise Retry(PAUSE_AFTER_REJECT) from error
        if not isinstance(error, exceptions.Ignore):
            outcome = outcomes.given_up(self.claimed, error)
            if self.task.throws and isinstance(error, self.task.throws):
                self.claimed.failed_as_expected, outcome.traceback = True, ""
            raise outcomes.Ended(outcome)


def _know_queue(app: Any, queue: str) -> None:
    """Or Celery might refuse to send a retry there."""
    if queue not in app.amqp.queues:
        app.amqp.queues.add(queue)
