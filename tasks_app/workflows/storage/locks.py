"""The lock on a job.

A task that takes it has it for as long as the task lives, so the engine's heartbeats renew it, a rerun after
a crash inherits it, and every ending frees it once the run has taken that ending. Code outside any task has
no heartbeat, and gets a lease.
"""

import os
import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from django.db.models import QuerySet
from django.db.models.functions import Now

from tasks_app import conf
from tasks_app.engine import control
from tasks_app.engine.database import db
from tasks_app.engine.settling import owners, pending_endings
from tasks_app.engine.tasks import task_locks
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.exceptions import Retry
from tasks_app.models import WorkflowRun
from tasks_app.workflows.storage import store

LEASE = timedelta(seconds=600)
REQUEUE_DELAY = timedelta(seconds=1)


def who_has_lock(run: WorkflowRun) -> str | None:
    return who_has_locks([run]).get(run.pk)


def who_has_locks(runs: Sequence[WorkflowRun]) -> dict[int, str]:
    """Who has each of the runs that are locked."""
    task_ids = {run.task_id for run in runs if run.task_id}
    at_work = control.still_live(task_ids)
    at_work |= pending_endings.undelivered([*task_ids - at_work])
    leased = {run.pk: run.locked_by for run in runs if run.locked_until and run.locked_until > db.now()}
    return leased | {run.pk: f"task {run.task_id}" for run in runs if run.task_id in at_work}


def for_update_or_retry(wanted: QuerySet[WorkflowRun]) -> list[WorkflowRun]:
    """Read one run for a task, which comes back later rather than wait for somebody's open transaction."""
    for _ in owners.lock_attempts():
        if (found := store.for_update(wanted, skip_locked=True)) or not wanted.exists():
            return found
    raise Retry(REQUEUE_DELAY)


class Locker(NamedTuple):
    """Whoever wants a lock. A run that it is given must have been read for update."""

    name: str
    task: ClaimedTask | None

    @property
    def signature(self) -> str:
        return f"{self.name}:{conf.host_name()}:{os.getpid()}:{threading.get_native_id()}"

    def holds(self, run: WorkflowRun) -> bool:
        if self.task:
            return run.task_id == self.task.id and self._is_current()
        return run.locked_by == self.signature

    def may_write(self, run: WorkflowRun) -> bool:
        return self.holds(run) or (who_has_lock(run) is None and self._is_current())

    def take(self, run: WorkflowRun) -> bool:
        if not self.may_write(run):
            return False
        row = WorkflowRun.objects.filter(pk=run.pk)
        if self.task is None:
            run.task_id, run.locked_by = None, self.signature
            row.update(task_id=None, locked_by=run.locked_by, locked_until=Now() + LEASE)
        elif run.task_id != self.task.id:
            run.task_id, run.locked_by = self.task.id, ""
            row.update(task_id=run.task_id, locked_by="", locked_until=None)
        return True

    def release(self, runs: QuerySet[WorkflowRun]) -> None:
        db.take_write_lock()
        if self._is_current():
            ours = runs.filter(task_id=self.task.id) if self.task else runs.filter(locked_by=self.signature)
            ours.update(task_id=None, locked_by="", locked_until=None)

    def _is_current(self) -> bool:
        """False for a process that was given up for dead, and whose task has gone to another."""
        return self.task is None or bool(task_locks.read_claimed([self.task.id], self.task.token))
