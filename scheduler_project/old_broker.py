"""Belfry 0.2 kept Celery's messages in files when it had no broker. A worker sends on what is left there."""

import fcntl
import logging
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kombu import Producer, Queue
from kombu.transport.virtual import Base64
from kombu.utils.json import loads

from tasks_app.core.celery_internals import project_app
from tasks_app.engine import duties

LOOK_SECONDS = 2

logger = logging.getLogger("belfry")


def keep_emptying(folder: Path) -> None:
    """The folder stays, since callers of 0.2 write to it until they are restarted, after the workers."""
    duties.every(LOOK_SECONDS)(lambda: send_leftovers(folder, project_app()))


def send_leftovers(folder: Path, app: Any) -> None:
    """Each file is removed only once its message is sent."""
    with (folder.parent / "broker.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several workers may look at once.
        # Waiting messages, and those that a worker took and never acknowledged. Names begin with the time.
        files = [*folder.glob("shared/queues/*/*"), *folder.glob("inboxes/*/taken/*/*")]
        if not files:
            return
        with app.connection_for_write() as connection:
            producer = Producer(connection)
            for file in sorted(files, key=lambda file: file.name):
                _send(file, producer, app)
                file.unlink()


def _send(file: Path, producer: Producer, app: Any) -> None:
    try:
        message = loads(file.read_bytes())
    except ValueError:
        logger.warning("Dropped the message %s, which a power cut left incomplete.", file)
        return
    name = unquote(file.parent.name.removesuffix(".d"))
    of_transport = ("body_encoding", "delivery_info", "delivery_tag", "expiration")
    producer.publish(
        Base64().decode(message["body"]),
        routing_key=name,
        declare=[app.amqp.queues.get(name) or Queue(name)],
        headers=message["headers"],
        content_type=message["content-type"],
        content_encoding=message["content-encoding"],
        **{key: value for key, value in message["properties"].items() if key not in of_transport},
    )
