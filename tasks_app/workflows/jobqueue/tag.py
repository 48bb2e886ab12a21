"""Waiting for the answer to a message."""

import time
from dataclasses import dataclass
from typing import Any

import msgspec

from tasks_app.api.handles import TaskHandle
from tasks_app.api.waiting import checked_timeout
from tasks_app.core.durations import Duration
from tasks_app.engine.database.dialects import as_json
from tasks_app.exceptions import TaskCancelled, TaskFailed
from tasks_app.workflows import messages
from tasks_app.workflows.handle import WorkflowHandle
from tasks_app.workflows.messages import ROUTER, Message, Packet, TaskResult
from tasks_app.workflows.running import reporting


@dataclass(frozen=True)
class Tag:
    """A message that was sent, by which to wait for its answer."""

    task: TaskHandle[Any]
    store: str

    def wait(self, timeout: Duration | None = None) -> Message | None:
        """Return the answer, which may hold an `error`, or None if the hook gave none."""
        began, timeout = time.monotonic(), checked_timeout(timeout)
        try:
            result = self.task.wait(timeout)
        except TaskCancelled:
            raise
        except TaskFailed:
            if (run := self.task.run) is None:
                raise
            return messages.with_error(Packet.decode(as_json(run.data)).message, run.error)
        result = result and msgspec.convert(result, TaskResult)
        if not result or result.stopped:
            return None
        answer: Message = result.message
        if (run := self.task.run) and run.type == messages.type_for(ROUTER):
            left = timeout and max(timeout - (time.monotonic() - began), 0)
            answer = reporting.answer(WorkflowHandle(answer["meta"]["id"], self.store).wait_until_over(left))
        return answer
