"""A scope and a span in Sentry for each attempt, and one event for each failure."""

from collections.abc import Iterator, MutableMapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from uuid import uuid4

import sentry_sdk
from sentry_sdk.utils import current_stacktrace, event_from_exception, safe_str

from tasks_app.core import encryption
from tasks_app.core.masking import masked_text
from tasks_app.engine.settling.announcing import FAILURE_LINE
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import Ended, Outcome
from tasks_app.models import RunStatus
from tasks_app.models.runs import FAILURES
from tasks_app.observability import monitors, tracing
from tasks_app.observability.tracing import Carrier

if TYPE_CHECKING:
    from sentry_sdk.types import Event, Hint

MAJOR_VERSION = int(sentry_sdk.VERSION.partition(".")[0])
_FIELDS = ("sentry-trace", "baggage")
ORIGIN = f"auto.queue.{tracing.SYSTEM}"
# Set on an exception that has had its event, or that Celery's integration has judged to need none.
DEALT_WITH = "_belfry_dealt_with"


def is_set_up() -> bool:
    return MAJOR_VERSION >= 2 and sentry_sdk.is_initialized()


class Sentry(tracing.Tracing):
    header = "sentry"
    trace_field = "sentry-trace"

    def here(self) -> Carrier:
        # Before version 2.12, only the class has this function.
        return dict(sentry_sdk.Scope.get_current_scope().iter_trace_propagation_headers())

    @contextmanager
    def looking_away(self) -> Iterator[None]:
        """The breadcrumbs end with the first scope, and the second has no span to add to."""
        with sentry_sdk.isolation_scope(), sentry_sdk.scope.use_scope(sentry_sdk.Scope()):
            yield

    @contextmanager
    def enqueue(self, call: NewTask) -> Iterator[None]:
        carrier, span = self.inherited(call), None
        if not carrier and sentry_sdk.get_current_span():
            span = _span("queue.publish", call.type, {"messaging.destination.name": call.options.queue})
        elif not carrier and call.owner:  # Or all that one beat ever fires would be a single trace.
            carrier = {self.trace_field: f"{uuid4().hex}-{uuid4().hex[:16]}"}
        with span or nullcontext():
            if carrier or span or tracing.CELERY_HEADER not in call.headers or not _celery_integration():
                call.headers[self.header] = {
                    k: v for k, v in (carrier or self.here()).items() if k in _FIELDS
                }
            yield

    @contextmanager
    def attempt(self, task: ClaimedTask) -> Iterator[None]:
        is_celerys = _celery_integration() and tracing.is_celerys(task.type)
        monitors.check_in_at_start(task)
        with _scope_for(task), nullcontext() if is_celerys else self._root_span(task), self.passing_on(task):
            try:
                yield
            except BaseException as error:
                # An interruption may be a timeout or a cancel. That is known once it is on record.
                if isinstance(failure := tracing.failure_in(error), Exception):
                    if not (is_celerys and isinstance(error, Ended)):
                        _capture(failure)
                    vars(failure)[DEALT_WITH] = True
                raise

    def announce(self, recorded: list[Outcome]) -> None:
        for ending in recorded:
            if ending.status in FAILURES and not ending.task.absorbed_by and not _is_dealt_with(ending):
                with _scope_for(ending.task) as scope:
                    sentry_sdk.continue_trace(self.carrier_in(ending.task.headers))
                    if ending.exception is None:
                        scope.fingerprint = [tracing.SYSTEM, ending.status.value, ending.task.type]
                        sentry_sdk.capture_message(f"{ending.task.type}: {ending.error}", "error")
                    else:
                        _capture(ending.exception)

    @contextmanager
    def _root_span(self, task: ClaimedTask) -> Iterator[None]:
        attributes = {
            "messaging.destination.name": task.options.queue,
            "messaging.message.id": str(task.id),
            "messaging.message.retry.count": task.attempt - 1,
        }
        postponement = None
        with _span("queue.process", task.type, attributes, self.carrier_in(task.headers)):
            try:
                yield
            except Exception as error:
                if tracing.failure_in(error) is not None:
                    raise
                postponement = error  # The span would take any exception for a failure.
        if postponement is not None:
            raise postponement


def _span(
    operation: str, name: str, attributes: dict[str, Any], root_in: Carrier | None = None
) -> AbstractContextManager[object]:
    attributes["messaging.system"] = tracing.SYSTEM
    if MAJOR_VERSION == 2:
        return _span_of_version_2(operation, name, attributes, root_in)
    attributes |= {"sentry.op": operation, "sentry.origin": ORIGIN}
    if root_in is None:
        return sentry_sdk.start_span(name=name, attributes=attributes)
    sentry_sdk.continue_trace(root_in)
    attributes["sentry.segment.name.source"] = "task"
    return sentry_sdk.start_span(name=name, attributes=attributes, parent_span=None)


def _span_of_version_2(
    operation: str, name: str, attributes: dict[str, Any], root_in: Carrier | None
) -> AbstractContextManager[object]:
    sdk: Any = sentry_sdk
    if root_in is None:
        span = sdk.start_span(op=operation, description=name)
    else:
        span = sdk.start_transaction(sdk.continue_trace(root_in, op=operation, name=name, source="task"))
    for key, value in attributes.items():
        span.set_data(key, value)
    return cast(AbstractContextManager[object], span)


@contextmanager
def _scope_for(task: ClaimedTask) -> Iterator[sentry_sdk.Scope]:
    with sentry_sdk.isolation_scope() as scope:
        scope.clear_breadcrumbs()
        scope.set_tag("belfry.task.type", task.type)
        scope.set_tag("belfry.task.id", task.id)
        scope.set_tag("belfry.task.attempt", task.attempt)
        scope.add_event_processor(partial(_masked, task))
        if not task.options.encrypt:
            yield scope
            return
        # The processors of the current scope come last, after the one that adds a Celery call's arguments.
        with sentry_sdk.new_scope() as current:
            current.add_event_processor(_without_values)
            yield scope


def _without_values(event: "Event", hint: "Hint") -> "Event":
    """The event of an encrypted task says what was raised and where, and nothing that the task wrote."""
    for exception in event.get("exception", {}).get("values", ()):
        exception["value"] = encryption.PLACEHOLDER
    for frame in _frames(event):
        frame.pop("vars", None)
    if "logentry" in event:
        event["logentry"] = {"message": encryption.PLACEHOLDER}
    event.pop("extra", None)
    event.pop("breadcrumbs", None)
    return event


def _capture(error: BaseException) -> None:
    mechanism = {"type": tracing.SYSTEM, "handled": False}
    options = {"client_options": sentry_sdk.get_client().options} if MAJOR_VERSION == 2 else {}
    event, hint = event_from_exception(error, mechanism=mechanism, **options)
    sentry_sdk.capture_event(event, hint=hint)


def _is_dealt_with(ending: Outcome) -> bool:
    if ending.exception is not None:
        return DEALT_WITH in vars(ending.exception)
    return ending.status is RunStatus.FAILED and bool(ending.traceback)  # By a process that has died since.


def _masked(task: ClaimedTask, event: "Event", hint: "Hint") -> "Event":
    """Sentry knows a secret only by a variable's name."""
    arguments = task.inputs
    _attach_bare_stack(event)
    for exception in event.get("exception", {}).get("values", ()):
        exception["value"] = masked_text(exception.get("value") or "", arguments)
    for frame in _frames(event):
        if (frame.get("module") or "").startswith("contextlib"):
            frame.pop("vars", None)
        _mask_values(frame.get("vars", {}), arguments)
    if _mask_values(line := cast(dict[str, Any], event.get("logentry", {})), arguments):
        line.pop("params", None)  # Apart from their template, they would not be known for secrets.
    _mask_values(event.get("extra", {}), arguments)
    for crumb in cast(dict[str, Any], event.get("breadcrumbs", {})).get("values", ()):
        if _mask_values(data := dict(crumb.get("data") or {}), arguments):  # The task's own dictionary stays.
            crumb["data"] = data
        if message := crumb.get("message"):
            crumb["message"] = masked_text(safe_str(message), arguments)
    return event


def _mask_values(values: MutableMapping[str, Any], arguments: str) -> bool:
    """Replace each value that holds a secret with its masked text, and say whether there was one."""
    texts = {name: safe_str(value) for name, value in values.items()}
    changed = {name: shown for name, text in texts.items() if (shown := masked_text(text, arguments)) != text}
    values.update(changed)
    return bool(changed)


def _attach_bare_stack(event: "Event") -> None:
    """Sentry would attach one with every variable, after the last chance to mask them."""
    is_wanted = sentry_sdk.get_client().options.get("attach_stacktrace")
    if is_wanted and not event.keys() & {"type", "exception", "stacktrace", "threads"}:
        stack = current_stacktrace()
        for frame in stack["frames"]:
            frame.pop("vars", None)
        event["threads"] = {"values": [{"stacktrace": stack, "crashed": False, "current": True}]}


def _frames(event: "Event") -> Iterator[dict[str, Any]]:
    """The event of a log line has its stack under `threads`."""
    for stack in (*event.get("exception", {}).get("values", ()), *event.get("threads", {}).get("values", ())):
        yield from (stack.get("stacktrace") or {}).get("frames", ())


def _without_own_variables(event: "Event", hint: "Hint") -> "Event":
    """Belfry's frames hold the arguments of a whole claim as text, inside an attempt and outside."""
    if event.get("logger") == "belfry":
        _attach_bare_stack(event)
    for frame in _frames(event):
        if (frame.get("module") or "").startswith("tasks_app."):
            frame.pop("vars", None)
    return event


def _without_failure_lines(event: "Event", hint: "Hint") -> "Event | None":
    """Belfry logs each failure too, which a project may have asked Sentry to make events of."""
    return None if getattr(hint.get("log_record"), "msg", None) is FAILURE_LINE else event


def _celery_integration() -> object:
    return sentry_sdk.get_client().get_integration("celery")


if MAJOR_VERSION >= 2:
    sentry_sdk.Scope.get_global_scope().add_event_processor(_without_failure_lines)
    sentry_sdk.Scope.get_global_scope().add_event_processor(_without_own_variables)
link = Sentry()
