"""Finding a step that a deploy has renamed, and that would so run a second time.

Where the function comes to it, such a step looks like one that has been added. Only the rest of the function
shows that nothing asks for the old record any more. So the function is rehearsed: replayed with no step
started and nothing saved.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any, NoReturn

from tasks_app.core import registry
from tasks_app.core.options import TaskOptions
from tasks_app.workflows.flow import Flow
from tasks_app.workflows.functions.flow import AsyncFunctionFlow, FunctionFlow
from tasks_app.workflows.functions.replay import Replay, Unwind
from tasks_app.workflows.messages import Message
from tasks_app.workflows.recorded import Kind, Record, Status

Key = tuple[str, int]  # A record's name and number.


class Rehearsal(Replay):
    """A pass that belongs to no task. A call with no record borrows that of a step which may be gone."""

    def __init__(
        self,
        function: Callable[..., Any],
        message: Message,
        records: Mapping[Key, Record],
        defaults: TaskOptions,
    ) -> None:
        self.document, self.records, self.defaults = Flow(message), dict(records), defaults
        self.undoing = self.is_unwinding = False
        self._function = inspect.unwrap(function)
        self._is_async = inspect.iscoroutinefunction(function)
        self._calls = Counter()
        mentioned = {*_names_in(self._function.__code__)}
        self._doubtful = {key for key, record in records.items() if _may_be_gone(record, mentioned)}
        self._unasked = dict(records)
        self._borrowers: dict[Key, str] = {}

    def find_rename(
        self, call: Callable[[Any], Any], wait: Callable[[Callable[[], Coroutine[Any, Any, None]]], object]
    ) -> str | None:
        """Return what is wrong. `call` gives the function a flow, and `wait` runs an `async def`."""
        if not self._doubtful:
            return None
        flow = FunctionFlow(self)

        async def call_async() -> None:
            with suppress(Unwind, Exception):
                await call(AsyncFunctionFlow(flow))

        if self._is_async:
            wait(call_async)
        else:
            with suppress(Unwind, Exception):
                call(flow)
        # A borrowed result may have led the function astray. Then it has left other records out too.
        if not self._doubtful.issuperset(self._unasked):
            return None
        renamed = [
            (self._unasked[key], name) for key, name in self._borrowers.items() if key in self._unasked
        ]
        return _complaint(*renamed[0]) if renamed else None

    def record_for(self, name: str, kind: str, digest: str = "", earlier_names: Sequence[str] = ()) -> Record:
        record = super().record_for(name, kind, digest, earlier_names)
        if record.status:
            self._unasked.pop((record.name, record.number), None)
            return record
        for key, old in self._unasked.items():
            if (
                key in self._doubtful
                and key not in self._borrowers
                and (old.kind, old.digest) == (kind, digest)
            ):
                self._borrowers[key] = name
                return old
        record.status = Status.SUCCEEDED  # A step that has been added returns None.
        return record

    def is_settled(self, record: Record) -> bool:
        if not self._unasked or record.status not in (Status.SUCCEEDED, Status.FAILED):
            self.unwind()
        return True

    def fail(self, reason: str) -> NoReturn:
        self.unwind()

    def progress(self, done: float, total: float | None) -> None:
        pass


def _may_be_gone(record: Record, mentioned: set[str]) -> bool:
    if record.kind in (Kind.CALL, Kind.MAP):
        return registry.lookup(record.name) is None
    return record.kind == Kind.RUN and record.status == Status.SUCCEEDED and record.name not in mentioned


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars, *code.co_varnames)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _complaint(old: Record, name: str) -> str:
    remedy = f"Step(..., renamed_from={old.name!r})" if old.kind == Kind.RUN else "its old type"
    return (
        f"The step {old.name!r} is gone, and {name!r} would run in its place with the same arguments. "
        f"If it has been renamed, give it {remedy}."
    )
