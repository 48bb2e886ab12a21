"""A batch's callbacks, and what has become of each."""

from typing import NamedTuple

from tasks_app.core import codec
from tasks_app.models import TaskBatch


class Callback(NamedTuple):
    when: str  # on_finish or on_success
    type: str
    task_id: int | None  # Once it has been enqueued.


def of_batch(batch: TaskBatch) -> list[Callback]:
    found, enqueued = [], batch.enqueued_callbacks or {}
    for when, stored in {"on_finish": batch.on_finish, "on_success": batch.on_success}.items():
        if stored:
            found.append(Callback(when, codec.decode(stored)["type"], None))
        elif when in enqueued:
            found.append(Callback(when, **enqueued[when]))
    return found
