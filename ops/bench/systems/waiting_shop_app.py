"""The shop, with a task that waits: a coroutine with Belfry, and a function for Celery's pools."""

from collections.abc import Iterable

from celery import shared_task

from .. import bodies, ledger
from . import Call
from .shop_app import WITH_BELFRY, app, install, unfinished  # noqa: F401

# With the default limit, the 500 greenlets of a gevent pool run out of connections and stop acknowledging.
app.conf.broker_transport_options = {"max_connections": 1000}

if WITH_BELFRY:
    task = shared_task(name="wait", acks_late=True, per_process=500)(bodies.wait)
else:
    task = shared_task(name="wait", acks_late=True)(ledger.work)


def enqueue_many(calls: Iterable[Call], kind: int = 0) -> None:
    for call in calls:
        task.delay(**call)
