"""Spans for OpenTelemetry, by its conventions for messaging."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import public_error
from tasks_app.observability import tracing
from tasks_app.observability.tracing import Carrier

_tracer = trace.get_tracer(tracing.SYSTEM)


def is_set_up() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider)


class OpenTelemetry(tracing.Tracing):
    header = "opentelemetry"
    trace_field = "traceparent"

    def here(self) -> Carrier:
        carrier: Carrier = {}
        propagate.inject(carrier)
        return carrier

    def looking_away(self) -> AbstractContextManager[object]:
        utilities = sys.modules.get("opentelemetry.instrumentation.utils")
        return utilities.suppress_instrumentation() if utilities else nullcontext()

    @contextmanager
    def enqueue(self, call: NewTask) -> Iterator[None]:
        if tracing.CELERY_HEADER in call.headers and _is_celery_instrumented():
            yield
            return
        carrier, queue = self.inherited(call), call.options.queue
        attributes = _attributes("send", queue, call.type)
        with (
            _continuing(carrier) if carrier else nullcontext(),
            _tracer.start_as_current_span(f"send {queue}", kind=SpanKind.PRODUCER, attributes=attributes),
        ):
            call.headers[self.header] = self.here()
            yield

    @contextmanager
    def attempt(self, task: ClaimedTask) -> Iterator[None]:
        with _continuing(self.carrier_in(task.headers)):
            if _is_celery_instrumented() and tracing.is_celerys(task.type):
                yield
                return
            with _span_for(task) as span, self.passing_on(task):
                try:
                    yield
                except BaseException as error:
                    if (failure := tracing.failure_in(error)) is not None and span.is_recording():
                        _record(span, task, failure)
                    raise


@contextmanager
def _continuing(carrier: Carrier) -> Iterator[None]:
    """Begin from an empty context, whatever an earlier task has left on this thread."""
    token = context.attach(propagate.extract(carrier, context.Context()))
    try:
        yield
    finally:
        context.detach(token)


def _span_for(task: ClaimedTask) -> AbstractContextManager[Span]:
    queue, sender = task.options.queue, trace.get_current_span().get_span_context()
    own: dict[str, str | int] = {"messaging.message.id": str(task.id), "belfry.task.attempt": task.attempt}
    return _tracer.start_as_current_span(
        f"process {queue}",
        kind=SpanKind.CONSUMER,
        attributes=_attributes("process", queue, task.type) | own,
        links=[Link(sender)] if sender.is_valid else [],
        record_exception=False,
        set_status_on_exception=False,
    )


def _attributes(operation: str, queue: str, task_type: str) -> dict[str, str | int]:
    return {
        "messaging.system": tracing.SYSTEM,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": queue,
        "belfry.task.type": task_type,
    }


def _record(span: Span, task: ClaimedTask, error: BaseException) -> None:
    """As `record_exception` does, but with the task's secrets masked."""
    masked, kind = (
        outcomes.given_up(task, public_error(error) if task.options.encrypt else error),
        type(error),
    )
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    event = {"type": name, "message": masked.error, "stacktrace": masked.traceback}
    span.add_event("exception", {f"exception.{key}": value for key, value in event.items()})
    span.set_attribute("error.type", name)
    span.set_status(StatusCode.ERROR, masked.error)


def _is_celery_instrumented() -> bool:
    module = sys.modules.get("opentelemetry.instrumentation.celery")
    return bool(module and module.CeleryInstrumentor().is_instrumented_by_opentelemetry)


link = OpenTelemetry()
