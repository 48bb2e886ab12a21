"""The async form of a verb: the verb itself, on the thread and connection of Django's async ORM."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from asgiref.sync import sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections

from tasks_app.api.context import running

P = ParamSpec("P")
S = TypeVar("S")
T = TypeVar("T")

# An asyncio task keeps its copy of this after the block that started it has ended, hence the event.
_transaction_ended: ContextVar[asyncio.Event | None] = ContextVar("transaction_ended", default=None)


def async_form(verb: Callable[Concatenate[S, P], T]) -> Callable[Concatenate[S, P], Coroutine[Any, Any, T]]:
    """Return a method's async twin. It finds the method by name, so it follows subclasses and mocks."""

    @wraps(verb)
    async def twin(self: S, /, *args: P.args, **kwargs: P.kwargs) -> T:
        result: T = await call(getattr(self, verb.__name__), *args, **kwargs)
        return result

    twin.__name__, twin.__doc__ = f"a{verb.__name__}", f"`{verb.__name__}`, for async code."
    return twin


async def call(verb: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    def noting_who_connects() -> T:
        usage = _Usage.of_this_thread()
        is_only_ours = usage.is_only_ours or connections[DEFAULT_DB_ALIAS].connection is None
        try:
            return verb(*args, **kwargs)
        finally:
            usage.is_only_ours = is_only_ours

    return await sync_to_async(noting_who_connects)()


@contextmanager
def noting_transaction() -> Iterator[None]:
    """For a block during which the thread of the async verbs has a transaction open."""
    outer = _transaction_ended.set(ended := asyncio.Event())
    try:
        yield
    finally:
        ended.set()
        _transaction_ended.reset(outer)


def has_transaction() -> bool:
    """Whether this coroutine's async verbs are part of a batch's transaction, or of an atomic task's."""
    ended, task = _transaction_ended.get(), running.get()
    return bool((ended and not ended.is_set()) or (task and task.options.atomic))


def release_connection() -> None:
    """Close this thread's connection, if it was opened for a verb and the project has not used it since.

    Under ASGI each request has a connection of its own, which it would keep for as long as it waits. One that
    the project has used stays open, since its session may hold a lock, a setting or a cursor.
    """
    connection = connections[DEFAULT_DB_ALIAS]
    if _Usage.of_this_thread().is_only_ours and not connection.in_atomic_block and connection.autocommit:
        connection.close()


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await something that must not be left half done. A cancel takes effect once it is over."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        raise


class _Usage:
    """Stays among a connection's execute wrappers, to see the project's own statements."""

    is_only_ours = False

    @classmethod
    def of_this_thread(cls) -> "_Usage":
        wrappers = connections[DEFAULT_DB_ALIAS].execute_wrappers
        if not (usage := next((each for each in wrappers if isinstance(each, cls)), None)):
            wrappers.insert(0, usage := cls())  # Django's `execute_wrapper` removes the last when it ends.
        return usage

    def __call__(self, execute: Callable[..., Any], *statement: Any) -> Any:
        self.is_only_ours = False
        return execute(*statement)
