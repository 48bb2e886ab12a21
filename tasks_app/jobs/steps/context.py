"""What a step can know about the job that it is running for."""

from tasks_app.api.context import current_task
from tasks_app.engine.database import db
from tasks_app.models import JobRun
from tasks_app.models.jobs import JOB


def current_run() -> JobRun | None:
    """Return the run, with its `job`, or None for a step that was enqueued as a task on its own."""
    task = current_task()
    if task.owner_kind != JOB or task.owner_id is None:
        return None
    return db.retry_through_outages(JobRun.objects.select_related("job").filter(pk=task.owner_id).get)
