"""The lock on a job.

A task that takes it has it for as long as the task lives, so the engine's heartbeats renew it, a rerun after
a crash inherits it, and every ending frees it. Code outside any task has no heartbeat, and gets a lease.
"""

import os
import socket
import threading
from datetime import timedelta
from typing import NamedTuple

from tasks_app.engine import claimed, control, db
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.models import WorkflowRun

LEASE = timedelta(seconds=600)
REQUEUE_DELAY = timedelta(seconds=1)


def holder_of(run: WorkflowRun) -> str | None:
    if run.task_id and control.status_of(run.task_id).is_live:
        return f"task {run.task_id}"
    return run.locked_by if run.locked_until and run.locked_until > db.now() else None


class Holder(NamedTuple):
    """Whoever wants a lock. Each method takes a run that was read for update."""

    name: str
    task: ClaimedTask | None

    @property
    def signature(self) -> str:
        return f"{self.name}:{socket.gethostname()}:{os.getpid()}:{threading.get_native_id()}"

    def holds(self, run: WorkflowRun) -> bool:
        if self.task:
            return run.task_id == self.task.id and self._is_current()
        return run.locked_by == self.signature

    def may_write(self, run: WorkflowRun) -> bool:
        return self.holds(run) or (holder_of(run) is None and self._is_current())

    def take(self, run: WorkflowRun) -> bool:
        if not self.may_write(run):
            return False
        if self.task:
            _write(run, task_id=self.task.id)
        else:
            _write(run, lessee=self.signature)
        return True

    def release(self, run: WorkflowRun) -> None:
        if self.holds(run):
            _write(run)

    def _is_current(self) -> bool:
        """False for a process that was given up for dead, and whose task has gone to another."""
        return self.task is None or bool(claimed.held([self.task.id], self.task.token))


def _write(run: WorkflowRun, task_id: int | None = None, lessee: str = "") -> None:
    run.task_id, run.locked_by, run.locked_until = task_id, lessee, db.now() + LEASE if lessee else None
    run.save(update_fields=["task_id", "locked_by", "locked_until"])
