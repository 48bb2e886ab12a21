"""The worker of `up` imports this, so that it serves every queue that the project's routes name.

A plain `celery worker` serves only the declared queues, and leaves the others to workers with `-Q`.
"""

from typing import Any

from celery import signals

from tasks_app.celery.periodic import rows
from tasks_app.celery.routes import celery_queue, routed_queues


@signals.celeryd_after_setup.connect
def _add_routed_queues(instance: Any, **_: Any) -> None:
    """It is connected before Belfry joins the worker, and so runs before Belfry looks at these queues."""
    queues = instance.app.amqp.queues
    excluded = instance.belfry.worker.excluded_queues if hasattr(instance, "belfry") else ()
    for name in map(celery_queue, (routed_queues() | rows.celery_queues()).difference(excluded)):
        queues.select_add(queues.get(name) or name)
