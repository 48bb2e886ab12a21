"""Named views. The key of each document in each view is worked out when it is saved, and kept in an index."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from django.db import transaction
from django.db.models import QuerySet

from tasks_app.core import codec, registry
from tasks_app.core.options import checked_label
from tasks_app.engine.database import bulk, db
from tasks_app.exceptions import InvalidInput, NotFound, did_you_mean
from tasks_app.models import WorkflowKey, WorkflowRun, WorkflowView
from tasks_app.workflows.messages import digest
from tasks_app.workflows.storage import encrypted

KeyOf = Callable[[codec.Object], Any]  # From a document.

REBUILD_ROWS = 2000

logger = logging.getLogger("belfry")
_views: dict[str, dict[str, KeyOf]] = {}
_built: set[tuple[str, str]] = set()


def register(store: str, view: str, key_of: KeyOf) -> None:
    if not callable(key_of):
        raise InvalidInput(f"The view {view!r} needs a function from a document to its key, not {key_of!r}.")
    _views.setdefault(store, {})[checked_label("view", view)] = key_of


def find(store: str, view: str, key: Any) -> QuerySet[WorkflowRun]:
    """The runs that a view holds under a key, the oldest first."""
    try:
        wanted = digest(store, view, key)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(f"No view can have this key: {error}.") from None
    if (store, checked_label("view", view)) not in _built:
        if not WorkflowView.objects.filter(store=store, name=view).exists():
            rebuild(store, view)
        transaction.on_commit(lambda: _built.add((store, view)))
    return WorkflowRun.objects.filter(keys__digest=wanted).order_by("keys__run")


def rebuild(store: str, view: str) -> None:
    """Work out the keys of all stored documents, a few at a time so that their steps can go on."""
    if checked_label("view", view) not in _of(store):
        hint = did_you_mean(view, _of(store)) or " Declare it with JobQueue.view()."
        raise NotFound(f"There is no view {view!r}.{hint}")
    runs, last = WorkflowRun.objects.filter(store=store).order_by("id").select_for_update(no_key=True), 0
    while True:
        with transaction.atomic():
            db.take_write_lock()
            if not (chunk := list(runs.filter(id__gt=last)[:REBUILD_ROWS])):
                break
            update([*map(encrypted.decrypted, chunk)], rebuilding=True)
        last = chunk[-1].pk
    WorkflowView.objects.get_or_create(store=store, name=view)


def update(runs: Sequence[WorkflowRun], *, rebuilding: bool = False) -> None:
    """Bring the keys of locked runs up to date, writing only those that changed."""
    wanted = {
        (run.pk, view): _digest(run, view, key_of) for run in runs for view, key_of in _of(run.store).items()
    }
    if not wanted:
        return
    older = [run.pk for run in runs if rebuilding or run.revision > 1]
    stored = WorkflowKey.objects.filter(run__in=db.id_list(older)) if older else WorkflowKey.objects.none()
    outdated = []
    for key_id, run_id, view, old in stored.values_list("id", "run", "view", "digest"):
        if wanted.get((run_id, view), old) == old:
            wanted.pop((run_id, view), None)
        else:
            outdated.append(key_id)
    if outdated:
        WorkflowKey.objects.filter(id__in=db.id_list(outdated)).delete()
    rows = [{"run_id": run_id, "view": view, "digest": new} for (run_id, view), new in wanted.items() if new]
    bulk.insert_rows(WorkflowKey, rows)


def _of(store: str) -> dict[str, KeyOf]:
    registry.discover()
    return _views.get(store, {})


def _digest(run: WorkflowRun, view: str, key_of: KeyOf) -> str | None:
    try:
        key = key_of(run.document)
        return None if key is None else digest(run.store, view, key)
    except LookupError:
        return None
    except Exception:
        logger.exception("The view %r cannot read job %s, and leaves it out.", view, run.key)
        return None
