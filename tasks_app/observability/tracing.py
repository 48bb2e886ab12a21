"""What Sentry and OpenTelemetry have in common: when to join them, and which trace a task continues."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from typing import ClassVar

from msgspec.structs import replace

from tasks_app.api import middleware
from tasks_app.core import codec, registry
from tasks_app.engine import hooks
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks import checkpoints, outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import Retry
from tasks_app.models.runs import FAILURES

Carrier = dict[str, str]

SYSTEM = "belfry"
CELERY_HEADER = "celery"

# Each SDK's module, and ours for it. Belfry imports no SDK that the project has not.
_unjoined = {"sentry_sdk": "sentry", "opentelemetry.trace": "otel"}
_joined: list["Tracing"] = []


class Tracing(middleware.Middleware, ABC):
    header: ClassVar[str]  # Where a task keeps its trace.
    trace_field: ClassVar[str]  # What a carrier always has.

    @abstractmethod
    def here(self) -> Carrier:
        """The trace that the calling code is in."""

    @abstractmethod
    def looking_away(self) -> AbstractContextManager[object]:
        """Nothing that this thread does in the block gets a span or a breadcrumb."""

    def announce(self, recorded: list[Outcome]) -> None:
        """Hear of attempts that have gone on record, also of those that no process saw end."""

    def carrier_in(self, headers: codec.Object) -> Carrier:
        """Celery's instrumentation puts the trace among the headers of its message."""
        match headers:
            case {self.header: dict(found)}:
                pass
            case {"celery": {"headers": dict(found)}} if self.trace_field in found:
                pass
            case _:
                return {}
        return {name: value for name, value in found.items() if isinstance(value, str)}

    def inherited(self, call: NewTask) -> Carrier:
        """The trace of a call that is stored far from its caller, as a run's next step is."""
        before = _predecessors.of(call)
        return self.carrier_in(call.headers) or (self.carrier_in(before.headers) if before else {})

    def passed_on(self, call: NewTask) -> NewTask:
        if self.carrier_in(call.headers):
            return call
        return replace(call, headers={**call.headers, self.header: self.here()})

    @contextmanager
    def passing_on(self, task: ClaimedTask) -> Iterator[None]:
        """What an attempt sends is stored after its span has ended."""
        try:
            yield
        finally:
            if task.sends:
                task.sends = [*map(self.passed_on, task.sends)]


class _Predecessors:
    """Finds the task of a call's owner that has just ended. A handler's endings are indexed only once."""

    _index: tuple[Sequence[Outcome], dict[tuple[object, ...], ClaimedTask]] = (), {}

    def of(self, call: NewTask) -> ClaimedTask | None:
        if not (call.owner and (endings := owners.current_endings())):
            return None
        indexed, tasks = self._index
        if indexed is not endings:
            tasks = {(each.task.owner_kind, each.task.owner_id): each.task for each in endings}
            self._index = endings, tasks
        return tasks.get(call.owner[:2])


_predecessors = _Predecessors()


def with_trace(call: NewTask) -> NewTask:
    """Give the caller's trace to a call that is kept and enqueued later."""
    join_sdks()
    for sdk in _joined:
        call = sdk.passed_on(call)
    return call


def following(headers: codec.Object, calls: Iterable[NewTask]) -> Iterable[NewTask]:
    """Give calls the trace of the task that has these headers."""
    traces = {sdk.header: carrier for sdk in _joined if (carrier := sdk.carrier_in(headers))}
    return (replace(call, headers=traces | call.headers) for call in calls) if traces else calls


@contextmanager
def unobserved() -> Iterator[None]:
    """For a request whose URL is a secret, since the SDKs record the URL of every request."""
    join_sdks()
    with ExitStack() as stack:
        for sdk in _joined:
            stack.enter_context(sdk.looking_away())
        yield


def join_sdks() -> None:
    """A project may set an SDK up at any time: in its settings, in wsgi.py, or after a fork."""
    for sdk, ours in [*_unjoined.items()]:
        if sdk in sys.modules:
            module = sys.modules.get(name := f"{__package__}.{ours}") or import_module(name)
            # Another thread may be in the middle of importing it.
            if hasattr(module, "link") and module.is_set_up() and _unjoined.pop(sdk, None):
                _joined.append(module.link)
                middleware.register(module.link)


def is_celerys(task_type: str) -> bool:
    known = registry.lookup(task_type)
    return bool(known and known.runs_in_celerys_tracer)


def failure_in(error: BaseException) -> BaseException | None:
    """Return the exception with which an attempt fails, or None if it is only postponed, say."""
    if isinstance(error, outcomes.Ended):
        return error.outcome.exception if error.outcome.status in FAILURES else None
    if isinstance(error, Retry):
        return (error.__cause__ or error) if error.counts else None
    return None if checkpoints.is_hand_over(error) else error


def _announce(recorded: list[Outcome]) -> None:
    join_sdks()
    for sdk in _joined:
        sdk.announce(recorded)


hooks.before_enqueue.append(join_sdks)
hooks.after_settling.append(_announce)
