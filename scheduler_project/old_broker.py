"""Belfry 0.2 kept Celery's messages in files when it had no broker. A worker sends on what is left there."""

import fcntl
import logging
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kombu import Producer, Queue
from kombu.transport.virtual import Base64
from kombu.utils.json import loads

logger = logging.getLogger("belfry")


def send_leftovers(folder: Path, app: Any) -> None:
    """Each file is removed only once its message is sent, and the folder when all are."""
    with (folder.parent / "broker.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Several workers may start at once.
        # Waiting messages, and those that a worker took and never acknowledged. Names begin with the time.
        files = [*folder.glob("shared/queues/*/*"), *folder.glob("inboxes/*/taken/*/*")]
        with app.connection_for_write() as connection:
            producer = Producer(connection)
            for file in sorted(files, key=lambda file: file.name):
                _send(file, producer, app)
                file.unlink()
        shutil.rmtree(folder, ignore_errors=True)
        Path(lock.name).unlink(missing_ok=True)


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
