"""A process's one event loop, which outlasts its tasks, and the threads for their synchronous calls."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextlib import suppress
from contextvars import copy_context
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded
from django.db import connections
from kombu.utils.compat import detect_environment

from tasks_app import conf
from tasks_app.api.context import Promise, sync_thread
from tasks_app.celery.running import coroutines
from tasks_app.core import django_internals
from tasks_app.worker.board import RunnerRow
from tasks_app.worker.sessions import Session, Sessions

ORM_THREADS = conf.Setting("SCHEDULER_ASYNC_ORM_THREADS", conf.Positive, 4)

# It is an extra, since a web server such as uvicorn would start to use it too.
_LOOP = "uvloop" if find_spec("uvloop") else "asyncio"

logger = logging.getLogger("belfry")


@cache
def is_possible() -> bool:
    """Greenlets share one thread, in which Django would take every task for a coroutine."""
    return bool(detect_environment() == "default")


class EventLoop:
    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop = import_module(_LOOP).new_event_loop()
        self.lanes = [_Lane() for _ in range(ORM_THREADS.value)]
        self._is_closing = False
        self.thread = threading.Thread(target=self._run, name="belfry-event-loop", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        while not self._is_closing:
            try:
                self.loop.run_forever()
            except BaseException:  # asyncio lets a SystemExit of any of its tasks through.
                logger.exception("A coroutine tried to end the event loop.")

    def close(self) -> None:
        """Cancel what tasks have left running, such as resources, and give it time to clean up."""
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(_cancel_all(), self.loop).result(conf.STOP_GRACE.value)
        self._is_closing = True
        self.loop.call_soon_threadsafe(self.loop.stop)
        for lane in self.lanes:
            lane.close()


async def _cancel_all() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)


@cache
def get() -> EventLoop:
    return EventLoop()


def close() -> None:
    if get.cache_info().currsize:
        get().close()
        get.cache_clear()


os.register_at_fork(after_in_child=get.cache_clear)


class _Lane:
    """A thread, and so a database connection, that several coroutines use in turn."""

    def __init__(self) -> None:
        self.users = 0
        self.serving: RunnerRow | None = None
        self.callers: dict[Promise, RunnerRow] = {}  # Of the calls that have not returned.
        self._calls: SimpleQueue[tuple[Callable[[], object], Promise, RunnerRow | None] | None] = (
            SimpleQueue()
        )
        self._thread: threading.Thread | None = None

    def start(self, call: Callable[[], object], outcome: Promise, row: RunnerRow | None = None) -> None:
        """The clock of the task with that `row` stands still while it waits for the calls of others."""
        if self._thread is None:
            thread = threading.Thread(target=self._serve, name="belfry-orm", daemon=True)
            thread.start()
            self._thread = thread
        if row:
            if self.serving is not row and (self.users > 1 or self.callers):
                row.pause()
            self.callers[outcome] = row
            if isinstance(outcome, Future):
                outcome.add_done_callback(self._forget_if_cancelled)
        self._calls.put((call, outcome, row))

    def close(self) -> None:
        self._calls.put(None)

    def held_up(self) -> set[RunnerRow]:
        """The tasks that wait behind the call of one that has been told to stop."""
        row = self.serving
        return {*self.callers.copy().values()} - {row} if row and row.stop_order() else set()

    def _serve(self) -> None:
        while given := self._calls.get():
            self._make(*given)
            del given  # Or the last call's arguments would live until the next.

    def _make(self, call: Callable[[], object], outcome: Promise, row: RunnerRow | None) -> None:
        def serving() -> object:
            self.serving = row
            if row:
                row.resume()
            try:
                return call()
            finally:
                self.serving = None
                self.callers.pop(outcome, None)

        _fulfil(outcome, serving)

    def _forget_if_cancelled(self, future: Future[Any]) -> None:
        if future.cancelled():
            self.callers.pop(future).resume()


class SyncCalls:
    """Where one task's `sync_to_async` calls run, and with them Django's async ORM: always on one thread.

    A session that it changes, or leaves in a transaction, is its own from then on.
    """

    __slots__ = ("_is_over", "_lane", "_private", "_returned", "_row", "_started")

    def __init__(self, row: RunnerRow) -> None:
        self._row = row
        self._started = self._returned = 0  # Calls. One thread counts each.
        self._is_over = False
        sync_thread.set(self)

    def start(self, call: Callable[[], object], outcome: Promise) -> None:
        if self._is_over:  # It comes from something that the task has left running.
            return get().lanes[0].start(call, outcome)
        if not self._started:
            self._private: list[Session] = []
            self._lane = min(get().lanes, key=attrgetter("users"))
            self._lane.users += 1
        self._started += 1
        return self._lane.start(partial(self._call, call), outcome, self._row)

    def _call(self, call: Callable[[], object]) -> object:
        sessions = Sessions.of_this_thread()
        shared = {each.connection.alias: connections[each.connection.alias] for each in self._private}
        for session in self._private:
            connections[session.connection.alias] = session.connection
        try:
            return call()
        finally:
            for alias, connection in shared.items():
                connections[alias] = connection
            self._private += [each for each in sessions.set_aside() if each not in self._private]
            self._returned += 1

    def close(self) -> bool:
        """Take no more calls for the task, and return whether it has made any."""
        self._is_over = True
        return self._started > 0

    async def end(self) -> bool:
        """Wait for a call that is still running. Return whether a transaction had to be rolled back."""
        self._lane.users -= 1
        if self._lane.users and self._returned == self._started and not self._private:
            return False
        outcome: Future[bool] = Future()
        self._lane.start(self._end, outcome, self._row)
        ending = asyncio.wrap_future(outcome)
        while not ending.done():
            # A cancellation that was sent as the body ended arrives here. If it ended this wait, the task
            # would be settled while its last call still runs.
            with suppress(asyncio.CancelledError):
                await asyncio.shield(ending)
        return ending.result()

    def _end(self) -> bool:
        left_open = any(session.in_transaction() for session in self._private)
        for session in self._private:
            session.discard()
        if not self._lane.users:  # Another may still be reading from a cursor.
            Sessions.of_this_thread().end_task()
        return left_open


class Awaited:
    """A coroutine that a thread waits for. That thread makes its synchronous calls, in its transaction."""

    def __init__(self, coroutine: Coroutine[Any, Any, object]) -> None:
        self._coroutine = coroutine
        self._loop = get().loop
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._task: asyncio.Task[None] | None = None
        self._outcome: Future[object] = Future()
        self._is_cancelled = False

    def result(self) -> object:
        """Return or raise only when the coroutine has ended, so that nothing of it outlives its lock."""
        self._loop.call_soon_threadsafe(self._start, context=copy_context())
        try:
            self._make_calls()
        except BaseException as interruption:  # From a signal's handler, as for Celery's soft time limit.
            self.cancel(interruption)
            while not self._outcome.done():
                self._make_calls()
            if not isinstance(interruption, SoftTimeLimitExceeded):
                raise
        return self._outcome.result()

    def cancel(self, reason: BaseException | None = None) -> None:
        self._is_cancelled = True
        self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel(reason))

    def start(self, call: Callable[[], object], outcome: Promise) -> None:
        if self._outcome.done():  # It comes from something that the task has left running.
            get().lanes[0].start(call, outcome)
        else:
            self._calls.put(partial(_fulfil, outcome, call))

    def _make_calls(self) -> None:
        while call := self._calls.get():
            call()

    def _start(self) -> None:
        sync_thread.set(self)
        django_internals.route_sync_calls(ROUTER)
        self._task = self._loop.create_task(self._await())

    async def _await(self) -> None:
        try:
            if self._is_cancelled:
                self._coroutine.close()
                raise asyncio.CancelledError
            self._outcome.set_result(await self._coroutine)
        except BaseException as error:
            self._outcome.set_exception(error)
        self._calls.put(None)


def _fulfil(future: Promise, call: Callable[[], object]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


class _Router(Executor):
    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        (sync_thread.get(None) or get().lanes[0]).start(partial(call, *args, **kwargs), future)
        return future


ROUTER = _Router()
coroutines.await_on_event_loop = lambda coroutine: Awaited(coroutine).result()
