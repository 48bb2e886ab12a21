"""Django signals about tasks, jobs and workflows. The sender is the task's type, or the name of the job or
the workflow, so compare it in the receiver.

A receiver's error is logged and changes nothing. All but `task_started` follow the commit.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from django.dispatch import Signal


class _Sending(threading.local):
    hand_over: Callable[[Callable[[], object]], None] | None = None  # See `engine.receivers`.


sending = _Sending()


class _AfterCommit(Signal):
    """A signal that the engine's own threads hand over, so that they never wait for a receiver."""

    def send_robust(self, sender: Any, **named: Any) -> list[tuple[Any, Any]]:
        if not (self.receivers and sending.hand_over):
            return super().send_robust(sender, **named)
        sending.hand_over(partial(super().send_robust, sender, **named))
        return []


task_enqueued = _AfterCommit()  # task_id
task_started = Signal()  # task_id, attempt
task_succeeded = _AfterCommit()  # task_id, attempt, result
task_failed = _AfterCommit()  # task_id, attempt, error, exception, final
workflow_ended = _AfterCommit()  # run_id, status, error
job_run_changed = _AfterCommit()  # job_id, run_id, status: as a run starts, and as it ends
