"""The half of `JobQueue` that deals with documents, their locks and their items."""

import logging
import threading
import time
from typing import Any

import msgspec
from django.db import transaction
from django.db.models import QuerySet

from tasks_app import conf
from tasks_app.api import context
from tasks_app.core import codec
from tasks_app.core.options import checked_label, checked_queue
from tasks_app.exceptions import InvalidInput
from tasks_app.models import WorkflowRun
from tasks_app.run_steps import EMPTIED
from tasks_app.workflows import messages
from tasks_app.workflows.jobqueue import items
from tasks_app.workflows.jobqueue.mailbox import Delivery
from tasks_app.workflows.messages import Meta, Options, Packet
from tasks_app.workflows.running import reporting
from tasks_app.workflows.running.changes import changing_runs
from tasks_app.workflows.storage import encrypted, locks, store, views
from tasks_app.workflows.storage.store import Status

REMEMBERED_REVISIONS = 10_000

logger = logging.getLogger("belfry")


class Document(dict[str, Any]):
    """A job's document. `duplicate` is true if `create_job` found it instead of making it."""

    duplicate = False


class ThreadState(threading.local):
    """What one thread is working on, so that threads can share a `JobQueue`."""

    def __init__(self) -> None:
        self.in_loop = False
        self.clear()

    def clear(self) -> None:
        self.job: codec.Object = {}
        self.locked: dict[str, int] = {}  # The runs whose locks it has, by id.
        self.revisions: dict[str, int] = {}  # Of the documents that it has read.
        self.packet = Packet()
        self.delivery: Delivery | None = None
        self.stopped = False
        self.forwarded = False


class Documents:
    def __init__(self, name: str = "jobqueue", *, debug: bool = False) -> None:
        self.name = checked_queue(name)
        self.debug = debug
        self.jobqueue_db = store.DEFAULT_STORE
        self.jobqueue_sync_delay = 1.0
        self.items_key = "domains"
        self.item_key = "domain"
        self._state = ThreadState()
        self.configure()

    @property
    def job(self) -> codec.Object:
        """The current job: a whole document, or just its `message` after a dequeue."""
        return self._state.job

    @job.setter
    def job(self, job: codec.Object) -> None:
        self._state.job = messages.mapping("A job", job)

    @property
    def job_locked(self) -> bool:
        return bool(self._state.locked)

    def configure(self) -> None:
        """Take `db` and `sync_delay` from SCHEDULER_JOBQUEUE, where it has them."""
        try:
            section = msgspec.convert(store.SECTION.value, store.Section, strict=False)
        except msgspec.ValidationError as error:
            raise conf.InvalidSetting(f"The setting {store.SECTION.name} is not valid: {error}.") from None
        self.jobqueue_db = checked_label("name of a store", section.get("db", self.jobqueue_db))
        self.jobqueue_sync_delay = section.get("sync_delay", self.jobqueue_sync_delay)

    def log(self, text: str) -> None:
        with messages.in_log_lines(self._meta):
            logger.info("%s", text)

    def get_job(self, id: str | None = None) -> Document | None:
        if run := self._named(id).first():
            return self._make_current(run)
        logger.warning("There is no job %r.", id)
        return None

    def create_job(self, msg: Any) -> Document | None:
        """Store and lock a new job, or return the one that the same user made of the same data just now."""
        if not isinstance(msg, dict):
            logger.warning("A job cannot be made of %s.", type(msg).__name__)
            return None
        if self.debug:
            messages.options(msg)["testmode"] = 1
        message = messages.checked(msg)
        key = messages.id_for(message, time.time())
        with changing_runs() as changes:
            if created := changes.create(self.jobqueue_db, {key: message}):
                msg.setdefault("meta", {})["id"] = key
                self._take(created[0])
        document = self._make_current(created[0] if created else self._named(key).get())
        document.duplicate = not created
        return document

    def update_job(self, msg: Any, status: str | None = None) -> Document | None:
        """Replace a job's message. Refused if another has its lock, or has written since it was read here."""
        if not (key := messages.job_id(msg)):
            return None
        message = messages.checked(msg)
        if not isinstance(status, str | None):
            raise InvalidInput(f"A status must be text, not {type(status).__name__}.")
        with changing_runs() as changes:
            run = next(iter(changes.lock_named(self.jobqueue_db, key)), None)
            if run is None or (obstacle := self._obstacle(run)):
                logger.warning("Job %r was not saved: %s.", key, obstacle if run else "it is unknown")
                _let_go()
                return None
            run.message = message
            reporting.set_status(run, status, messages.type_for(self.name))
            changes.touch(run)
            task = self._locker.task
            is_our_step = task and task.id == run.task_id and messages.is_step(task)
            if run.status in WorkflowRun.OVER and not run.finished_at and not is_our_step:
                changes.end(run, Status(run.status))
        return self._make_current(run)

    def job_done(self, msg: Any) -> Document | None:
        return self.update_job(msg, Status.DONE.value)

    def job_failed(self, msg: Any) -> Document | None:
        return self.update_job(msg, Status.FAILED.value)

    def job_pending(self, msg: Any) -> Document | None:
        return self.update_job(msg, Status.PENDING.value)

    def view(self, name: str, key_of: views.KeyOf) -> None:
        """Declare a view. `key_of(document)` gives its key, or None or a KeyError to leave it out."""
        views.register(self.jobqueue_db, name, key_of)

    def rebuild_view(self, name: str) -> None:
        """Work out a view's keys again, after its function has changed."""
        views.rebuild(self.jobqueue_db, name)

    def find_job(self, view: str, key: Any) -> Document | None:
        run = views.find(self.jobqueue_db, view, key).first()
        return self._make_current(run) if run else None

    def find_all_jobs(self, view: str, key: Any) -> list[Document]:
        return [self._read(run) for run in views.find(self.jobqueue_db, view, key)]

    def lock_job(self, msg: Any, mode: str = "lock") -> bool:
        """Take or extend a job's lock, trying twice. Failing that, say why in the message's `error`."""
        if mode == "unlock":
            return self.unlock_job(msg)
        if mode != "lock":
            raise InvalidInput(f"The mode is 'lock' or 'unlock', not {mode!r}.")
        if not (key := messages.job_id(msg)) or self._lock(key):
            return True
        time.sleep(self.jobqueue_sync_delay)
        if self._lock(key):
            return True
        run = self._named(key).first()
        reason = f"{locks.who_has_lock(run) or 'another'} has its lock" if run else "it is unknown"
        msg["error"] = f"Job {key} cannot be locked: {reason}."
        return False

    def unlock_job(self, msg: Any) -> bool:
        if key := messages.job_id(msg):
            self._unlock(key)
        return True

    def find_item_index(self, data: Options, name: Any) -> int | None:
        listed = messages.mapping("The data", data).get(self.items_key)
        for index, item in enumerate(listed if isinstance(listed, list) else ()):
            if isinstance(item, dict) and self.item_key in item and item[self.item_key] == name:
                return index
        return None

    def remove_items(self, data: Options, *names: Any) -> list[Any]:
        removed = []
        for name in names:
            if (index := self.find_item_index(data, name)) is not None:
                removed.append(data[self.items_key].pop(index))
        if removed:
            data.setdefault(f"removed_{self.items_key}", []).extend(removed)
        return removed

    def recalculate(self) -> bool | None:
        """Write `total`, and `net` and `tax_amount` if there is tax, into the current job's options."""
        options = messages.part(messages.part(self.job.get("message"), "data"), "options")
        if not isinstance(listed := options.get(self.items_key), list) or not listed:
            logger.warning("The job has no %s to add up.", self.items_key)
            return None
        items.write_totals(options, listed)
        return True

    @property
    def _meta(self) -> Meta:
        return messages.part(self.job.get("message"), "meta")

    @property
    def _locker(self) -> locks.Locker:
        delivery = self._state.delivery
        return locks.Locker(self.name, delivery.task if delivery else context.running.get())

    def _named(self, key: Any) -> QuerySet[WorkflowRun]:
        return store.named(self.jobqueue_db, key)

    def _lock(self, key: str, *, or_retry: bool = False) -> bool:
        self._state.locked.pop(key, None)
        read = locks.for_update_or_retry if or_retry else store.for_update
        with transaction.atomic():
            if not any(map(self._take, read(self._named(key)))):
                _let_go()
        return key in self._state.locked

    def _take(self, run: WorkflowRun) -> bool:
        if taken := self._locker.take(run):
            self._state.locked[run.key] = run.pk
        return taken

    def _unlock(self, key: str) -> None:
        self._state.locked.pop(key, None)
        self._locker.release(self._named(key))

    def _obstacle(self, run: WorkflowRun) -> str | None:
        if run.emptied_at:
            return EMPTIED
        if not self._locker.may_write(run):
            return "another has its lock"
        if self._state.revisions.get(run.key, run.revision) != run.revision:
            return "it has changed since it was read"
        if run.status in (Status.CANCELLED, Status.UNDOING) and run.task_id and self._locker.holds(run):
            return "it has been cancelled"
        return None

    def _read(self, run: WorkflowRun) -> Document:
        revisions = self._state.revisions
        revisions.pop(run.key, None)
        revisions[run.key] = run.revision
        if len(revisions) > REMEMBERED_REVISIONS:
            del revisions[next(iter(revisions))]
        return Document(encrypted.decrypted(run).document)

    def _make_current(self, run: WorkflowRun) -> Document:
        self.job = document = self._read(run)
        return document


def _let_go() -> None:
    """After a refusal, free the row, or its step could not end until the caller's transaction does."""
    transaction.set_rollback(True)
