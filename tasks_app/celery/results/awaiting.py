"""`aget` for Celery's results: `get`, once the waiters' thread has found that it will not block."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from celery import exceptions, states
from celery.result import EagerResult, ResultSet

from tasks_app.api import asynchronous, waiting
from tasks_app.core import celery_internals, codec
from tasks_app.engine.watching import Watch
from tasks_app.exceptions import WaitTimeout, WrongState

_Metas = dict[str, codec.Object]


class _Awaited:
    """The calls whose results somebody wants, and the earlier links whose failure would end the wait."""

    def __init__(self, result: Any, follows_parents: bool) -> None:
        self.calls = [*_unread(result)]
        self.parents: list[Any] = []
        while follows_parents and (result := getattr(result, "parent", None)) is not None:
            self.parents += _unread(result)
        self.ready: _Metas = {}

    def is_over(self) -> bool:
        earlier = (self.ready.get(str(parent.id), {}).get("status") for parent in self.parents)
        has_failed = any(state in states.PROPAGATE_STATES for state in earlier)
        return has_failed or all(str(call.id) in self.ready for call in self.calls)


async def aget(result: Any, timeout: float | None = None, propagate: bool = True) -> Any:
    """Like `get`, for async code. It holds neither a thread nor a connection while it waits."""
    awaited = _Awaited(result, follows_parents=propagate and not isinstance(result, ResultSet))
    if not all(call.backend.persistent for call in awaited.calls):
        raise WrongState("This result backend answers only the thread that made a call. Use TaskHandle.aof.")
    if awaited.calls:
        try:
            await waiting.answer(_ENDINGS, awaited, f"The call {awaited.calls[0].id}", timeout)
        except WaitTimeout as error:
            raise exceptions.TimeoutError("The operation timed out.") from error

    def get() -> Any:
        for call in (*awaited.calls, *awaited.parents):
            if meta := awaited.ready.get(str(call.id)):
                celery_internals.accept_meta(call, dict(meta))
        read = result.join if isinstance(result, ResultSet) else result.get
        return read(propagate=propagate, disable_sync_subtasks=False)

    return await asynchronous.call(get)


def _unread(result: Any) -> Iterator[Any]:
    if isinstance(result, ResultSet):
        for member in result:
            yield from _unread(member)
    elif not isinstance(result, EagerResult) and celery_internals.is_unread(result) and not result.ignored:
        yield result


def _endings(all_awaited: set[_Awaited]) -> dict[_Awaited, bool]:
    # Each thread has an instance of the backend, and one instance can answer for all of its kind.
    wanted: dict[object, list[tuple[_Awaited, Any]]] = defaultdict(list)
    for awaited in all_awaited:
        for call in (*awaited.calls, *awaited.parents):
            if str(call.id) not in awaited.ready:
                wanted[call.app, type(call.backend), call.backend.url].append((awaited, call))
    for calls in wanted.values():
        metas = _read(calls[0][1].backend, {str(call.id) for _, call in calls})
        for awaited, call in calls:
            if (meta := metas[str(call.id)])["status"] in states.READY_STATES:
                awaited.ready[str(call.id)] = meta
    return {awaited: True for awaited in all_awaited if awaited.is_over()}


def _read(backend: Any, ids: set[str]) -> _Metas:
    if isinstance(backend, celery_internals.ResultStore):
        return backend.read(ids)  # type: ignore[no-any-return]
    return {call_id: backend.get_task_meta(call_id) for call_id in ids}


_ENDINGS = Watch(_endings)
