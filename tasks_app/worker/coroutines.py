"""Running an `async def` task. Its event loop has a thread of its own, which no signal handler reaches."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from asgiref.sync import async_to_sync


class CoroutineRun:
    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine
        self._task: asyncio.Task[Any] | None = None
        self._cancelled = False

    def result(self) -> Any:
        """Return or raise only when the coroutine has ended, so that nothing of it outlives its lock."""
        return async_to_sync(self._await)()

    def cancel(self) -> None:
        self._cancelled = True
        if self._task:
            with suppress(RuntimeError):  # The loop has just been closed.
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)

    async def _await(self) -> Any:
        self._task = asyncio.current_task()
        if self._cancelled:
            self._coroutine.close()
            return None
        return await self._coroutine
