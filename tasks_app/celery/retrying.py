"""What becomes of a Celery call when somebody retries it after it has failed or was cancelled."""

from datetime import datetime

from msgspec.structs import replace

from tasks_app.celery.messages import HEADER
from tasks_app.engine import db, hooks
from tasks_app.engine.new_tasks import NewTask
from tasks_app.exceptions import BelfryError
from tasks_app.models import TaskRun

# These were meant for the first try. With them a retry would expire at once, or have no retries of its own.
_SPENT_HEADERS = frozenset({"expires", "eta", "retries"})


def _prepare(tasks: dict[TaskRun, NewTask]) -> dict[TaskRun, NewTask | BelfryError]:
    calls = {run: task for run, task in tasks.items() if HEADER in task.headers}
    if not calls:
        return {}
    now = db.now()
    return {run: _afresh(call, now) for run, call in calls.items()}


def _afresh(call: NewTask, now: datetime) -> NewTask:
    stored = {**call.headers[HEADER], "retried_at": now.timestamp()}
    stored["headers"] = {k: v for k, v in stored.get("headers", {}).items() if k not in _SPENT_HEADERS}
    stored["properties"] = {k: v for k, v in stored.get("properties", {}).items() if k != "expiration"}
    stored.pop("refusal", None)
    return replace(call, headers={**call.headers, HEADER: stored})


hooks.before_retry.append(_prepare)
