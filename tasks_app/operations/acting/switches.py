"""What holds work back. Each switch returns what it has entered in the action log."""

from collections.abc import Sequence

from django.db.models import Model

from tasks_app.core.limits import MOST
from tasks_app.core.options import checked_label
from tasks_app.engine import queues, recurrence
from tasks_app.engine.database import db
from tasks_app.engine.gate import overrides, waking
from tasks_app.exceptions import InvalidInput, NotFound, WrongState
from tasks_app.jobs.defining.fields import username
from tasks_app.models import (
    Job,
    LimitOverride,
    Queue,
    Suspension,
)
from tasks_app.operations.accounts.access import User
from tasks_app.operations.acting import action_log
from tasks_app.operations.reading import limits

WHILE_PAUSED = "Tasks that are running will finish. Waiting ones that have an expiry may expire meanwhile."


def pause_queue(user: User, queue: str, via: str = "") -> str:
    with db.transaction():
        queues.pause(queue)
        done = f"Paused the queue “{queue}”{via}. {WHILE_PAUSED}"
        return _logged(user, Queue(queue), done)


def resume_queue(user: User, queue: str, via: str = "") -> str:
    with db.transaction():
        queues.resume(queue)
        return _logged(user, Queue(queue), f"Resumed the queue “{queue}”{via}.")


def pause_type(user: User, task_type: str) -> str:
    with db.transaction():
        overrides.set_paused(checked_label("task type", task_type), True)
        done = f"Paused the type “{task_type}”. {WHILE_PAUSED}"
        return _logged(user, LimitOverride(task_type), done)


def resume_type(user: User, task_type: str) -> str:
    with db.transaction():
        overrides.set_paused(checked_label("task type", task_type), False)
        waking.after_commit(waking.wake_all)
        return _logged(user, LimitOverride(task_type), f"Resumed the type “{task_type}”.")


def override_limit(user: User, name: str, size: int | None, via: str = "") -> str:
    """Give a limit another size on all workers. 0 holds all of its tasks, and None ends the override."""
    if not (limit := next((each for each in limits.states() if each.name == name), None)):
        raise NotFound(f"There is no limit “{name[:300]}” now.")
    if size is not None and not limit.is_adjustable:
        raise InvalidInput(f"The limit “{name}” has no size to change.")
    if size is not None and not 0 <= size <= MOST:
        raise InvalidInput(f"The size of a limit is from 0 to {MOST:,}, not {size}.")
    with db.transaction():
        overrides.set_size(name, size)
        waking.after_commit(waking.wake_all)
        done = f"Reset the limit “{name}”" if size is None else f"Set the limit “{name}” to {size:,}"
        return _logged(user, LimitOverride(name), f"{done}{via}." + (f" {WHILE_PAUSED}" if size == 0 else ""))


def suspend_scheduler(user: User, via: str = "", exempt: Sequence[Job] = ()) -> str:
    with db.transaction():
        if not recurrence.suspend(username(user), [job.pk for job in exempt]):
            raise WrongState("The scheduler is suspended already.")
        but = f", but for {', '.join(map(str, exempt))}" if exempt else ""
        return _logged(user, Suspension.objects.latest("id"), f"Suspended{via or ' the scheduler'}{but}.")


def resume_scheduler(user: User, via: str = "") -> str:
    with db.transaction():
        if not recurrence.resume():
            raise WrongState("The scheduler is not suspended.")
        return _logged(user, Suspension.objects.latest("id"), f"Resumed{via or ' the scheduler'}.")


def _logged(user: User, subject: Model, message: str) -> str:
    action_log.record(user, [subject], message)
    return message
