"""Tasks that were enqueued by a process whose code lacks their type, as an older one may during a deploy.

That process cannot know the options that the type declares. So it stores a *draft*, whose header has what
its owner needs to make the task properly. The first worker that has the type does that, and puts the task
back in the place of running it. It then waits in its own queue, and under its own limits.
"""

from collections.abc import Callable

import msgspec

from tasks_app.core import codec
from tasks_app.core.options import DEFAULT_QUEUE
from tasks_app.engine.enqueueing.enqueue import columns_of
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask, Owner
from tasks_app.engine.tasks.outcomes import NextAttempt, Outcome
from tasks_app.exceptions import InvalidInput, MissingKey
from tasks_app.models import RunStatus, Worker

HEADER = "belfry_draft"

# By owner kind. Each gets the draft's type, its arguments and its header.
makers: dict[str, Callable[[str, str, codec.Object], NewTask]] = {}


def queue() -> str:
    """Return one that the worker with the newest code serves, since nobody may serve the default queue."""
    youngest = Worker.objects.alive().order_by("-started_at").first()
    if youngest is None or youngest.serves(DEFAULT_QUEUE):
        return DEFAULT_QUEUE
    return str(next(iter(youngest.queues), DEFAULT_QUEUE))


def is_draft(task: ClaimedTask) -> bool:
    return task.owner_kind in makers and HEADER in task.headers


def completed(task: ClaimedTask) -> Outcome:
    headers, kind = task.headers, task.owner_kind or ""
    try:
        made = makers[kind](task.type, task.data, headers.pop(HEADER))
    except MissingKey as error:
        return outcomes.left_to_others(task, str(error))
    except InvalidInput as error:
        return outcomes.given_up(task, error)
    made = msgspec.structs.replace(
        made, owner=Owner(kind, task.owner_id or 0, task.owner_step), headers=headers
    )
    # It has not started, so it must not pass the calls before it under `ordered`, as a retry would.
    columns = columns_of(made) | {"is_retry": False, "data": made.data}
    return Outcome(task, RunStatus.POSTPONED, next_attempt=NextAttempt(0, writes_run=False, columns=columns))
