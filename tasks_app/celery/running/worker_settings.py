"""What a task's process knows of the Celery worker that it belongs to."""

from dataclasses import dataclass, field
from typing import Any

from celery.utils.imports import symbol_by_name
from celery.utils.nodenames import gethostname

from tasks_app.celery.messages import Message


@dataclass
class WorkerSettings:
    hostname: str = field(default_factory=gethostname)
    time_limit: float | None = None
    soft_time_limit: float | None = None
    consumer: Any = None


this_worker = WorkerSettings()


def worker_request(task: Any, message: Message, **options: Any) -> Any:
    """Return the task's `Request`, which in a Celery worker follows a message from outside the pool."""
    kind = symbol_by_name(task.Request)
    return kind(message, app=task.app, task=task, hostname=this_worker.hostname, **options)
