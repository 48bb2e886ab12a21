"""What a step's function is given."""

from datetime import datetime
from typing import Any, Literal

from tasks_app.core.durations import Duration
from tasks_app.core.options import checked_label, checked_moment
from tasks_app.exceptions import InvalidInput
from tasks_app.workflows import messages
from tasks_app.workflows.messages import Message, Meta, Options

WAIT_KEYS = ("wait_for", "wait_seconds", "wait_until", "on_deadline", "event_id")


def forget_wait(meta: Meta) -> None:
    for key in WAIT_KEYS:
        meta.pop(key, None)


class Flow:
    """A run, as one step sees it. Its changes are saved if the step succeeds, and only then."""

    def __init__(self, message: Message) -> None:
        self.message = message
        self.stopped = False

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
        return messages.part(self.message, "response").get("result")

    @property
    def event(self) -> Any:
        """The data of the event that ended the last wait, or None if its deadline did."""
        return messages.part(self.message, "response").get("event")

    def wait_for(
        self,
        event: str,
        *,
        deadline: datetime | Duration | None = None,
        on_deadline: Literal["fail", "continue"] = "fail",
        event_id: str | None = None,
    ) -> None:
        """Once this step has returned, start no other until the event has come. No worker is held."""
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
        forget_wait(self.meta)
        self.meta.update(wait)
        self.stopped = True
