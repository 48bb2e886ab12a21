"""How an encrypted run's document and events are stored.

The stored document is itself a message, with only what Belfry notes of the run's course, and the whole of it
as a token beside that. So a page can show a run as it was read, and only code that moves it needs the key.
"""

from copy import copy
from typing import Any

from tasks_app.core import encryption
from tasks_app.engine.database.dialects import as_json
from tasks_app.models import WorkflowRun
from tasks_app.workflows import messages, recorded

_READABLE_META = (
    *("id", "workflow", "worker", "log", "skipped", "undone", "wait_for", "wait_batch"),
    *(messages.ENCRYPTED, messages.CALLER, recorded.CODE),
)


def document(run: WorkflowRun) -> str:
    """Return the column `message`. The error of an encrypted run has only the class of its exception."""
    if not messages.is_encrypted(run.message):
        return as_json(run.message)
    meta = {key: run.meta[key] for key in _READABLE_META if key in run.meta}
    error = {"error": run.error} if run.error else {}
    return as_json({"meta": meta, **error, **encryption.encrypt_value(run.message)})


def decrypted(run: WorkflowRun) -> WorkflowRun:
    """Return the run with its whole document. If it is encrypted, that is a copy. It may raise MissingKey."""
    if messages.is_encrypted(run.message):
        run = copy(run)
        run.message = encryption.decrypt_value(run.message)
    return run


def event_id(run: WorkflowRun, given: str) -> str:
    """A digest needs no key, so a second delivery is known after a rotation too."""
    return messages.digest(run.key, given) if messages.is_encrypted(run.message) else given


def event_data(run: WorkflowRun, data: Any) -> str:
    return as_json(encryption.encrypt_value(data) if messages.is_encrypted(run.message) else data)


def data_of_event(run: WorkflowRun, stored: Any) -> Any:
    return encryption.decrypt_value(stored) if messages.is_encrypted(run.message) else stored
