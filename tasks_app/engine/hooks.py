"""Where features plug into the engine, so that the engine need not import them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from django.db.models import QuerySet

if TYPE_CHECKING:
    from tasks_app.engine.claimed import ClaimedTask
    from tasks_app.engine.new_tasks import NewTask
    from tasks_app.engine.outcomes import Outcome
    from tasks_app.exceptions import BelfryError
    from tasks_app.models import TaskRun

T = TypeVar("T")
Chain = list[Callable[[T], AbstractContextManager[object]]]

Duty = Callable[[], None]

# They get every attempt that went on record, after the commit.
announcers: list[Callable[[list["Outcome"]], None]] = []
duties: dict[Duty, "When"] = {}
before_enqueue: list[Callable[[], None]] = []  # They may add to the chains.
around_enqueue: Chain["NewTask"] = []
users_around_enqueue: Chain["NewTask"] = []  # The links of that chain that are not Belfry's own.
around_attempt: Chain["ClaimedTask"] = []
# They get the tasks that would retry some runs, in the transaction that stores them. They return those that
# they change, and an error for those that they refuse.
before_retry: list[Callable[[dict["TaskRun", "NewTask"]], dict["TaskRun", "NewTask | BelfryError"]]] = []

# For an external id that has no task, they may return the id of a task whose failure is the reason.
stand_ins: list[Callable[[str], int | None]] = []


class When(NamedTuple):
    seconds: float
    if_any: Sequence[QuerySet[Any]]


class Membership(NamedTuple):
    """For an owner that counts its tasks, as a batch does. Each is called in the storing transaction."""

    join: Callable[[int, int, bool], None]  # The owner's id, how many tasks, and whether it may refuse them.
    take_back: Callable[[Sequence["TaskRun"]], None]  # The last runs of tasks that are about to be retried.
    handle: Callable[[int], Any]  # What users get for the owner's id.


memberships: dict[str, Membership] = {}  # By owner kind.


def wrapped(chain: Chain[T], subject: T) -> ExitStack:
    """Enter each link of a middleware chain, the first outermost."""
    with ExitStack() as stack:
        for link in chain:
            stack.enter_context(link(subject))
        return stack.pop_all()


def every(seconds: float, *, if_any: Sequence[QuerySet[Any]] = ()) -> Callable[[Duty], Duty]:
    """Register a duty for the upkeep of every worker. Several workers may do it at the same time.

    With `if_any`, it is passed over while all those sets of rows are empty, which costs far less.
    """

    def register(duty: Duty) -> Duty:
        duties[duty] = When(seconds, if_any)
        return duty

    return register
