"""Reading and writing the documents of runs, a set at a time."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, TypedDict

from django.db.models import QuerySet

from tasks_app import conf
from tasks_app.core import codec, keeping
from tasks_app.engine.database import bulk, db
from tasks_app.engine.database.dialects import as_json
from tasks_app.models import WorkflowEvent, WorkflowRun
from tasks_app.workflows.messages import CALLER, ROUTER, Message
from tasks_app.workflows.storage import encrypted, views

Status = WorkflowRun.Status


class Section(TypedDict, total=False):
    db: str
    sync_delay: float


SECTION: conf.Setting[Section] = conf.Setting("SCHEDULER_JOBQUEUE", dict[str, Any], {})
DEFAULT_STORE = "jobqueue"

_ID = re.compile(r"[0-9a-f]{32}")
_UNSAVED = {
    "revision": 0,
    "status": Status.NEW.value,
    "queue": ROUTER,
    "updated_at": None,
    **dict.fromkeys(("workflow", "step", "waits_for", "locked_by"), ""),
}


def default() -> str:
    return SECTION.value.get("db", DEFAULT_STORE)


def is_id(key: Any) -> bool:
    return isinstance(key, str) and bool(_ID.fullmatch(key))


def named(store: str, key: Any) -> QuerySet[WorkflowRun]:
    """The run with this id, if there is one. The id may be anything that a message held."""
    return WorkflowRun.objects.filter(key=key, store=store) if is_id(key) else WorkflowRun.objects.none()


def for_update(runs: QuerySet[WorkflowRun], *, skip_locked: bool = False) -> list[WorkflowRun]:
    """Read runs, decrypted, and keep other writers from their rows until the commit."""
    db.take_write_lock()
    locked = runs.order_by("id").select_for_update(no_key=True, skip_locked=skip_locked)
    return [*map(encrypted.decrypted, locked)]


def reserve(store: str, messages: Mapping[str, Message]) -> list[WorkflowRun]:
    """Return a new run, yet to be saved, for each id that is free. Among racing callers the index decides."""
    keys, parameters = bulk.select_values({"key": ("text", [*messages])}, {"store": ("text", store)})
    rows = db.query(
        f"""INSERT INTO {WorkflowRun._meta.db_table} (key, store, status, message)
            SELECT key, store, '', '' FROM ({keys}) AS wanted WHERE true
            ON CONFLICT DO NOTHING RETURNING id, key, created_at""",
        **parameters,
    )
    runs = []
    for run_id, key, created_at in sorted(rows):
        messages[key]["meta"]["id"] = key
        own = {"id": run_id, "key": key, "message": messages[key], "created_at": db.to_datetime(created_at)}
        runs.append(WorkflowRun(store=store, **own, **_UNSAVED))
    return runs


def add_event(event: WorkflowEvent) -> bool:
    """Store an event, unless its run has had one of that name and id."""
    statement = f"""INSERT INTO {WorkflowEvent._meta.db_table} (run_id, name, event_id, data)
                    VALUES (%(run)s, %(name)s, %(id)s, %(data)s) ON CONFLICT DO NOTHING RETURNING id"""
    event.event_id = encrypted.event_id(event.run, event.event_id)
    data = encrypted.event_data(event.run, event.data)
    return bool(db.query(statement, run=event.run_id, name=event.name, id=event.event_id, data=data))


def save(runs: Sequence[WorkflowRun], now: datetime) -> None:
    """Write runs that were reserved or read `for_update`, as their next revision."""
    bulk.update_rows(WorkflowRun, [{"id": run.pk, **_revise(run, now)} for run in runs])
    views.update(runs)


def _revise(run: WorkflowRun, now: datetime) -> dict[str, object]:
    """Make the columns that follow from the document agree with it, and return all that may have changed."""
    run.revision += 1
    run.updated_at = now
    run.finished_at = (run.finished_at or now) if run.status in WorkflowRun.OVER else None
    run.workflow = _text(run.meta.get("workflow"))
    is_ending = run.finished_at or (run.undo and run.status == Status.UNDOING)
    run.waits_for = "" if is_ending else _text(run.meta.get("wait_for"))
    if not run.waits_for:
        run.deadline = None
    return {
        "message": encrypted.document(run),
        "given_key": run.given_key,
        "revision": run.revision,
        "status": _text(run.status),
        "workflow": run.workflow,
        "step": run.step,
        "steps_ahead": as_json(run.steps_ahead),
        "undo": as_json(run.undo) if run.undo else None,
        "queue": run.queue,
        "waits_for": run.waits_for,
        "deadline": run.deadline,
        "task_id": run.task_id,
        "locked_by": "" if run.task_id else run.locked_by,  # A lease that ran out must not come back to life.
        "updated_at": now,
        "finished_at": run.finished_at,
        "caller_id": caller if isinstance(caller := run.meta.get(CALLER), int) else None,
        "keep_until": _keep_until(run),
    }


def _keep_until(run: WorkflowRun) -> datetime | None:
    if not run.finished_at:
        return None
    seconds = keeping.seconds_to_keep(
        run.meta.get("keep"), run.meta.get("keep_failed"), succeeded=run.status == Status.DONE
    )
    return run.finished_at + timedelta(seconds=seconds) if seconds else None


def _text(value: Any) -> str:
    return codec.storable(str(value)) if value else ""
