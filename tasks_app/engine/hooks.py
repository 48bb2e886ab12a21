"""Where features plug into the engine, so that the engine need not import them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import TypeVar

from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import BelfryError
from tasks_app.models import TaskRun

T = TypeVar("T")
Chain = list[Callable[[T], AbstractContextManager[object]]]


# They get every attempt that went on record, after the commit.
after_settling: list[Callable[[list[Outcome]], None]] = []
before_enqueue: list[Callable[[], None]] = []  # They may add to the chains.
around_enqueue: Chain[NewTask] = []
users_around_enqueue: Chain[NewTask] = []  # The links of that chain that are not Belfry's own.
around_attempt: Chain[ClaimedTask] = []
# They get the tasks that would retry some runs, in the transaction that stores them. They return those that
# they change, and an error for those that they refuse.
before_retry: list[Callable[[dict[TaskRun, NewTask]], dict[TaskRun, NewTask | BelfryError]]] = []

# For an external id that has no task, they may return the id of a task whose failure is the reason.
upstream_failure_finders: list[Callable[[str], int | None]] = []


def enter_chain(chain: Chain[T], subject: T) -> ExitStack:
    """Enter each link of a middleware chain, the first outermost."""
    with ExitStack() as stack:
        for link in chain:
            stack.enter_context(link(subject))
        return stack.pop_all()
