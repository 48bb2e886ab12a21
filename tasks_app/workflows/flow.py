"""What a step's function is given."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from itertools import groupby
from typing import Any, Literal

from msgspec.structs import replace

from tasks_app.api.context import current_task
from tasks_app.api.tasks import AnyTask, Task
from tasks_app.batches.batch import Batch
from tasks_app.core import codec
from tasks_app.core.durations import Duration
from tasks_app.core.options import checked_label, checked_moment
from tasks_app.engine.tasks.new_tasks import with_keys
from tasks_app.exceptions import InvalidInput, WrongState
from tasks_app.workflows import messages
from tasks_app.workflows.messages import Calls, Message, Meta, Options

WAIT_KEYS = ("wait_for", "wait_seconds", "wait_until", "on_deadline", "event_id", "wait_batch", "retry_batch")
SLEEP = "end of sleep"  # The event that a sleeping run waits for.


def forget_wait(meta: Meta) -> None:
    for key in WAIT_KEYS:
        meta.pop(key, None)


def require_encrypted_run(called: str) -> None:
    if not current_task().options.encrypt:
        raise InvalidInput(
            f"{called} is encrypted, and this run would store its arguments or its result as they are. "
            "Give the workflow encrypt=True."
        )


class Flow:
    """A run, as one step sees it. Its changes are saved if the step succeeds, and only then."""

    def __init__(self, message: Message) -> None:
        self.message = message
        self.stopped = False
        self.mapped: list[Calls] | None = None

    @property
    def id(self) -> str:
        return str(self.meta["id"])

    @property
    def meta(self) -> Meta:
        return messages.part(self.message, "meta")

    @property
    def options(self) -> Options:
        return messages.options(self.message)

    @options.setter
    def options(self, options: Options) -> None:
        self.message["data"]["options"] = messages.mapping("The options", options)

    @property
    def result(self) -> Any:
        """What the step before returned."""
        return messages.result(self.message)

    @property
    def event(self) -> Any:
        """The data of the event that ended the last wait, or None if its deadline did."""
        return messages.part(self.message, "response").get("event")

    def wait_for(
        self,
        event: str | Batch,
        *,
        deadline: datetime | Duration | None = None,
        on_deadline: Literal["fail", "continue"] = "fail",
        event_id: str | None = None,
    ) -> None:
        """Once this step has returned, start no other until the event has come or the batch has succeeded.

        No worker is held.
        """
        if isinstance(event, Batch):
            if deadline is not None or event_id is not None:
                raise InvalidInput("A wait for a batch takes no deadline and no event id.")
            current_task().wait_for(event)
            return
        if on_deadline not in ("fail", "continue"):
            raise InvalidInput(f"on_deadline is 'fail' or 'continue', not {on_deadline!r}.")
        wait: Meta = {"wait_for": checked_label("event", event)}
        if event_id is not None:
            wait["event_id"] = messages.identity("event id", event_id)
        if deadline is not None:
            moment = checked_moment("The deadline", deadline)
            if isinstance(moment, datetime):
                wait["wait_until"] = moment.timestamp()
            else:
                wait["wait_seconds"] = max(moment, 0)
            wait["on_deadline"] = on_deadline
        self._stop(replaces=self.meta.get("wait_for") not in (None, SLEEP) and event != SLEEP)
        self.meta.update(wait)

    def sleep(self, duration: Duration | datetime) -> None:
        """Once this step has returned, start no other for so long, or until then. No worker is held."""
        checked_moment("A sleep", duration)
        self.wait_for(SLEEP, deadline=duration, on_deadline="continue")

    def map(self, task: AnyTask, calls: Iterable[Mapping[str, Any]]) -> None:
        """Once this step has returned, run the task for each mapping of arguments, side by side.

        The next step gets their results, in order, as `result`. If any of them fails, so does this step.
        """
        if not isinstance(calls, Iterable) or isinstance(calls, Mapping | str):
            raise InvalidInput(f"flow.map takes a list of mappings, not {type(calls).__name__}.")
        if current_task().options.unique:
            raise WrongState("A unique step stands for several runs, so it cannot map.")
        if (task := Task.of(task)).options.encrypt:
            require_encrypted_run(task.type)
        mapped, new_tasks = [], map(with_keys, map(task.call_for, calls))
        for like, group in groupby(new_tasks, lambda call: replace(call, data="{}", known_keys=None)):
            alike = list(group)
            keys = [call.known_keys for call in alike] if like.options.has_keys else []
            mapped.append(Calls(like, [codec.decode(call.data) for call in alike], keys))
        self._stop()
        self.mapped = mapped

    def wait_for_retry_of(self, batch_id: int) -> None:
        """Repeat those calls of an earlier map that did not succeed, and wait for them."""
        self._stop()
        self.meta.update(wait_batch=batch_id, retry_batch=True)

    def finish(self) -> None:
        """Called when the step has returned."""
        if batch_id := current_task().awaited_batch:
            self._stop()
            self.meta["wait_batch"] = batch_id

    def _stop(self, *, replaces: bool = False) -> None:
        if self.stopped and not replaces:
            raise WrongState("A step can do one of sleep, map and wait_for, once. Give the other a step too.")
        forget_wait(self.meta)
        self.stopped = True
