"""Tasks that log and report progress, and real SDKs that write to the journal. OBSERVED_BY names them."""

import asyncio
import logging
import os
from datetime import timedelta

from celery import chord, shared_task
from celery.utils.log import get_task_logger

from tasks_app import Batch, Retry, Task, current_task, jobs, task
from tasks_app.workflows import Workflow
from tests.support import journal

SDKS = os.environ.get("OBSERVED_BY", "").split()

logger = logging.getLogger("shop")


def _talk(word, gate):
    logger.warning("%s is 100%% here", word)
    current_task().progress(1, 4)
    if gate:
        journal.note("talking")
        journal.wait_at(gate)
    logger.warning("%(word)s again", {"word": word})
    current_task().progress(4, 4)


@task(on_crash="fail")
def talk(word, gate=None, password=None):
    _talk(word, gate)


@task(per_process=10)
def talk_in_thread(word, gate=None):
    _talk(word, gate)


@task
async def talk_in_coroutine(word, gate=None):
    await asyncio.to_thread(_talk, word, gate)


@shared_task
def talk_in_celery(word):
    get_task_logger(__name__).warning("%s from Celery", word)
    print(f"printed {word}")


@task
def chatter(lines, width=10):
    for number in range(lines):
        logger.warning("line %d %s", number, "x" * width)


@task
def report(done, total=None):
    current_task().progress(done, total)


@task(backoff=0)
def stumble(user=None, password=None, until_attempt=99):
    if user:
        import sentry_sdk

        sentry_sdk.set_user({"id": user})
        logger.warning("Serving %s", user)
    if current_task().attempt < until_attempt:
        raise ValueError(f"Refused {password}")


@task
def blurt(password):
    logger.warning("Trying %s", password, extra={"sent": password})
    raise ValueError("Refused")


@task
async def stumble_later(user):
    import sentry_sdk

    sentry_sdk.set_user({"id": user})
    await asyncio.sleep(0.05)
    raise KeyError(user)


@task
def not_yet():
    if current_task().attempt == 1:
        raise Retry(timedelta(0))


@shared_task
def celery_stumble():
    raise OSError("From Celery")


@shared_task(bind=True, max_retries=1)
def celery_blurt(self, password):
    raise self.retry(exc=OSError(f"Refused {password}"), countdown=0)


@shared_task
def celery_link(*_):
    pass


def one(flow):
    pass


def two(flow):
    flow.map(report, [{"done": 1}])


def three(flow):
    pass


@task
def call_back(batch_id):
    pass


traced = Workflow("traced", steps=[one, two, three])


@task
def set_everything_off():
    stumble.using(attempts=2).enqueue(until_attempt=2)
    not_yet.enqueue()
    jobs.run("traced")
    traced.start()
    (celery_link.s() | celery_link.s()).delay()
    Task.named(celery_stumble.name).enqueue()
    chord([celery_link.s(), celery_link.s()], celery_link.s()).delay()
    with Batch("traced", on_finish=call_back) as batch:
        report.using(batch=batch).enqueue_many([{"done": 1}, {"done": 2}])


def _set_up_sentry():
    import sentry_sdk
    from sentry_sdk.integrations.celery import CeleryIntegration
    from sentry_sdk.integrations.logging import LoggingIntegration

    class ToJournal(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            for item in envelope.items:
                if item.type in ("event", "check_in"):
                    journal.note(f"sentry {item.type}", body=item.payload.json)
                elif item.type == "transaction":  # Version 2 of the SDK sends these in the place of spans.
                    name, trace = item.payload.json["transaction"], item.payload.json["contexts"]["trace"]
                    journal.note(
                        "span", type=name, trace=trace["trace_id"], failed=trace.get("status", "ok") != "ok"
                    )

    def note_span(span, hint):
        attributes = span["attributes"]
        if span["is_segment"] and attributes.get("sentry.op") == "queue.process":
            journal.note("span", type=span["name"], trace=span["trace_id"], failed=span["status"] != "ok")
        elif attributes.get("sentry.op") == "subprocess":
            journal.note("sentry program", body=span["name"])
        elif attributes.get("sentry.op") == "http.client":
            journal.note("sentry request", body=span["name"])
        return span

    sentry_sdk.init(
        "http://key@sentry.invalid/1",  # The transport sends nothing there.
        transport=ToJournal,
        traces_sample_rate=1,
        before_send_span=note_span,
        auto_enabling_integrations=False,
        integrations=[
            LoggingIntegration(event_level=logging.WARNING if "log-events" in SDKS else None),
            *([CeleryIntegration(monitor_beat_tasks="beat" in SDKS)] if "celery" in SDKS else []),
        ],
    )


def _set_up_opentelemetry():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

    class ToJournal(SpanProcessor):
        def on_end(self, span):
            attributes = dict(span.attributes)
            journal.note(
                "span" if span.kind is trace.SpanKind.CONSUMER else "send",
                name=span.name,
                type=attributes.get("belfry.task.type") or attributes["celery.task_name"],
                trace=span.context.trace_id,
                id=span.context.span_id,
                parent=span.parent and span.parent.span_id,
                links=[link.context.span_id for link in span.links],
                failed=not span.status.is_ok,
                attributes=attributes,
                events=[dict(event.attributes) for event in span.events],
            )

    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(ToJournal())
    if "celery" in SDKS:
        from opentelemetry.instrumentation.celery import CeleryInstrumentor

        CeleryInstrumentor().instrument()


if "sentry" in SDKS:
    _set_up_sentry()
if "otel" in SDKS:
    _set_up_opentelemetry()
