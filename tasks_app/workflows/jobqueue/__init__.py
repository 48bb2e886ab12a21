"""`JobQueue`, which calls a run a job. It has two halves: `documents`, and on top of that `messaging`.

A sender waits for its answer with a `tag`. Outside a Celery worker, messages come from the `mailbox`.
"""

from tasks_app.workflows.jobqueue.messaging import JobQueue

__all__ = ["JobQueue"]
