"""What an alert is about: a task type, or whatever the task's owner says that it works for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Model

from tasks_app.engine.tasks.outcomes import Outcome


@dataclass(frozen=True, slots=True)
class Subject:
    """Alerts with one `key` share their five an hour, their digest and their recovery notice."""

    key: int | str  # Unique within the owner kind. For an owner, it is shown as #id#.
    name: str
    command: str = ""  # By default the task's type and its arguments. It must be masked.
    recipients: Sequence[str] = ()  # On top of those in the settings.
    tenant_id: int | None = None
    run: Model | None = None  # The link leads to its admin page, by default to that of the task's run.
    started_at: datetime | None = None  # By default the task's start.
    run_succeeded: bool = True  # False for the success of a step that others follow.


Describer = Callable[[list[Outcome]], Mapping[int, Subject]]

describers: dict[str, Describer] = {}


def type_scope(task_type: str) -> str:
    """Give this to `describer`, in the place of an owner kind, to tell apart the tasks of one type."""
    return f"task:{task_type}"


def describer(kind: str) -> Callable[[Describer], Describer]:
    """Register the function that gives the subjects of an owner kind's final outcomes, by task id.

    It runs in the settling transaction, after the owner's handler. It gets every failure, and successes only
    while a subject of the kind is failing. A task that it leaves out is reported under its type.
    """

    def register(describe: Describer) -> Describer:
        describers[kind] = describe
        return describe

    return register
