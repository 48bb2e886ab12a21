"""What an attempt has logged and how far it has got, whether it is running or over."""

from tasks_app.core.progress import Progress
from tasks_app.models import FutureTask, TaskRun, WorkerTask


def log_of(row: WorkerTask | FutureTask | TaskRun) -> str | None:
    """It was cut and masked before it was stored."""
    return None if isinstance(row, FutureTask) else row.log


def progress_of(row: WorkerTask | FutureTask | TaskRun) -> Progress | None:
    return None if isinstance(row, FutureTask) or not row.progress else Progress(*row.progress)
