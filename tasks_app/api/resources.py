"""Clients and pools that outlive a task: opened once on a process's event loop, and closed when it ends."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import Context
from functools import update_wrapper
from inspect import isasyncgenfunction
from typing import Generic, TypeVar

from tasks_app.exceptions import InvalidInput

T = TypeVar("T")


class Resource(Generic[T]):
    """Await a call of it to get the value. If opening fails, those who wait fail. The next tries again."""

    def __init__(self, function: Callable[[], AsyncIterator[T]]) -> None:
        self._open = asynccontextmanager(function)
        self._opened: dict[asyncio.AbstractEventLoop, tuple[asyncio.Future[T], asyncio.Task[None]]] = {}
        update_wrapper(self, function)

    async def __call__(self) -> T:
        loop = asyncio.get_running_loop()
        if loop not in self._opened:
            # In an asyncio task of its own, which shares no cancel and no context with the first to ask.
            value = loop.create_future()
            self._opened[loop] = value, loop.create_task(self._hold(value), context=Context())
        value = self._opened[loop][0]
        return value.result() if value.done() else await asyncio.shield(value)

    async def _hold(self, value: asyncio.Future[T]) -> None:
        try:
            async with self._open() as opened:
                value.set_result(opened)
                with suppress(asyncio.CancelledError):
                    await asyncio.Future()
        except Exception as error:
            if value.done():
                raise
            value.set_exception(error)
        finally:
            value.cancel()
            del self._opened[asyncio.get_running_loop()]


def resource(function: Callable[[], AsyncIterator[T]]) -> Resource[T]:
    """Make an async generator that yields once into something that the coroutines of a process share."""
    if not isasyncgenfunction(function):
        raise InvalidInput(f"@resource needs an `async def` that yields once, not {function!r}.")
    return Resource(function)
