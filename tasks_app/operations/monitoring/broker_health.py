"""Whether the broker does its work. Stored tasks go on without it, so its failure is easy to miss."""

from contextlib import suppress
from typing import Any
from uuid import uuid4

from kombu import Producer, Queue

from tasks_app.celery.routes import app
from tasks_app.core.notation import first_line
from tasks_app.engine import publisher

# Elsewhere, as on SQS, a queue costs money or time to make, so connecting has to do.
WRITTEN_TO = ("redis", "amqp")


def problems() -> list[str]:
    broker = None
    try:
        broker = app.connection_for_write(transport_options=publisher.TRANSPORT_OPTIONS)
        if broker.transport.driver_type == "belfry":
            return []  # It is the database, which has its own examination.
        broker.ensure_connection(max_retries=0)
        if broker.transport.driver_type in WRITTEN_TO:
            _send_and_take(broker)
        broker.release()
    except Exception as error:  # Each transport has errors of its own.
        with suppress(Exception):
            broker.collect(socket_timeout=0.1)  # type: ignore[union-attr]
        return [f"{_diagnosis(error)}: {first_line(error)}"]
    return []


def _send_and_take(broker: Any) -> None:
    """A broker that is full still takes connections."""
    queue = Queue(f"belfry.probe.{uuid4().hex}", durable=False, exclusive=True, auto_delete=True)(broker)
    queue.declare()
    Producer(broker).publish("", routing_key=queue.name)
    queue.get(no_ack=True, accept=["json"])


def _diagnosis(error: Exception) -> str:
    text = str(error).lower()
    if "maxmemory" in text:
        return "The broker is full"
    if "timeout" in text or "timed out" in text:
        return "The broker is too slow, or has blocked its clients because it is full"
    return "The broker cannot be reached"
