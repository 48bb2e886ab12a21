"""Each call on tasks and their handles, and each kind of task from enqueue to record."""

from collections.abc import Iterator

from ..figures import Figure
from ..lab import Lab
from ..sizes import without_and_with_workers


def run(lab: Lab) -> Iterator[Figure]:
    return without_and_with_workers(lab, "tasks", 1_000, f"{__package__}._tasks")
