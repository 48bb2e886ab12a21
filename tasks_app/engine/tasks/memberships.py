"""Owners that count their tasks, as a batch does."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tasks_app.models import TaskRun


class Membership(NamedTuple):
    """For an owner that counts its tasks, as a batch does. Each is called in the storing transaction."""

    join: Callable[[int, int, bool], None]  # The owner's id, how many tasks, and whether it may refuse them.
    take_back: Callable[[Sequence[TaskRun]], None]  # The last runs of tasks that are about to be retried.
    handle: Callable[[int], Any]  # What users get for the owner's id.


by_owner_kind: dict[str, Membership] = {}
