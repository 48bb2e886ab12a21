"""Running one attempt at a task, and turning whatever it does into an outcome."""

import asyncio
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from types import CoroutineType
from typing import Any, NoReturn

import msgspec
from asgiref.sync import sync_to_async
from celery.exceptions import WorkerShutdown, WorkerTerminate
from django.db import DEFAULT_DB_ALIAS, Error, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from tasks_app import signals
from tasks_app.api import context
from tasks_app.core import codec, django_internals, encryption, registry
from tasks_app.core.options import TaskOptions
from tasks_app.core.progress import as_stored
from tasks_app.core.step_runner import RunsSteps, TimesItsSteps, step_runner
from tasks_app.engine import hooks
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.enqueueing import drafts
from tasks_app.engine.settling.settle import settle_in_task_transaction
from tasks_app.engine.tasks import checkpoints, cursors, outcomes
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Ended, Outcome
from tasks_app.engine.tasks.permits import Permit
from tasks_app.exceptions import Interrupted, MissingKey, Retry
from tasks_app.models.runs import SUCCEEDED, RunStatus
from tasks_app.worker import event_loop
from tasks_app.worker.board import AT_MOST_ONCE, WAITS, Reason, RunnerRow
from tasks_app.worker.sessions import Sessions

# On SQLite an atomic task keeps every other writer waiting.
SQLITE_ATOMIC_TIMEOUT = 10.0

_decode_arguments = msgspec.json.Decoder(codec.Object).decode


def interrupt_here() -> NoReturn:
    raise Interrupted


class Runner:
    """A place in which one task runs at a time, on a thread or as a coroutine, with its row on the board."""

    __slots__ = ("_lock", "_pid", "interrupt", "is_interruptible", "row", "stopped_for", "task")

    def __init__(self, row: RunnerRow, interrupt: Callable[[], object] = interrupt_here) -> None:
        self.row = row
        self.interrupt = interrupt
        self.task: ClaimedTask | None = None
        self.is_interruptible = False
        self.stopped_for: Reason | None = None
        self._pid = os.getpid()
        # The monitor's thread checks `is_interruptible` and then interrupts. If the task could end between
        # the two, the interruption would hit the next task. So `_end` takes this lock too.
        self._lock = threading.RLock()

    def interrupt_if_ordered(self) -> None:
        """Interrupt the task if upkeep has ordered that, and only once."""
        with self._lock:
            if self.is_interruptible and (reason := self.row.stop_order()):
                self.is_interruptible = False
                self.stopped_for = reason
                self.interrupt()

    def execute(self, task: ClaimedTask, sessions: Sessions | None) -> Outcome:
        """Run a task on this thread. An outcome that an atomic task has committed has a `run_id`."""
        began = time.monotonic()
        try:
            task_type = _type_to_run(task)
            arguments = _arguments(task, task_type)
            if task.permit:
                began = _wait_for_permit(task, task.permit)
            if task.options.atomic:
                outcome = self._call_atomically(task, task_type, arguments, began)
            else:
                outcome = self._call(task, task_type, arguments, began)
        except BaseException as error:
            # An interruption that was sent as the body returned is raised inside `_call`'s own `_end`, and
            # cuts that short. The board would then go on showing the task.
            self._end()
            if _ends_the_process(error):
                raise
            outcome = self._outcome_of(task, error)
            if task.loops:
                cursors.save_loops(task)
        left_open = sessions and sessions.open and sessions.end_task(interrupted=bool(self.stopped_for))
        return self._complete_outcome(outcome, began, left_open)

    async def execute_async(self, task: ClaimedTask) -> Outcome:
        """Run a task as the event loop's current task."""
        began, sync_calls = time.monotonic(), event_loop.SyncCalls(self.row)
        try:
            task_type = _type_to_run(task)
            arguments = _arguments(task, task_type)
            if task.permit:
                await asyncio.sleep(task.permit.delay)
                began = _wait_for_permit(task, task.permit)
            result = None
            self._begin(task, task_type, began)
            if signals.task_started.receivers:
                await sync_to_async(_signal_start)(task)
            if hooks.around_attempt:
                with hooks.enter_chain(hooks.around_attempt, task):
                    result = await task_type.call(arguments)
            else:
                result = await task_type.call(arguments)
            self.is_interruptible = False
            outcome = self._succeeded(task, result)
        except BaseException as error:
            self.is_interruptible = False
            outcome = self._outcome_of(task, error)
            if task.loops:
                # If the coroutine was cancelled just before its body raised, the cancellation arrives at this
                # next `await`, and would take the outcome with it.
                with suppress(asyncio.CancelledError):
                    await sync_to_async(cursors.save_loops)(task)
        left_open = sync_calls.close() and await sync_calls.end()
        self._end()
        return self._complete_outcome(outcome, began, left_open)

    def _call(
        self, task: ClaimedTask, task_type: registry.TaskType, arguments: codec.Object, began: float
    ) -> Outcome:
        result, outer = None, context.running.get()
        try:
            self._begin(task, task_type, began)
            if signals.task_started.receivers:
                _signal_start(task)
            if hooks.around_attempt:
                with hooks.enter_chain(hooks.around_attempt, task):
                    result = self.result_of(task_type.call(arguments))
            elif (result := task_type.call(arguments)) is not None:
                result = self.result_of(result)
            if os.getpid() != self._pid:
                raise SystemExit
        except BaseException as error:
            if os.getpid() != self._pid:
                _end_forked_child(error)
            raise
        finally:
            self._end()
            context.running.set(outer)
        return self._succeeded(task, result)

    def result_of(self, returned: Coroutine[Any, Any, object] | object) -> object:
        if not isinstance(returned, CoroutineType):
            return returned
        awaited, interrupt = event_loop.Awaited(returned), self.interrupt
        try:
            self.interrupt = awaited.cancel
            return awaited.result()
        finally:
            self.interrupt = interrupt

    def _call_atomically(
        self, task: ClaimedTask, task_type: registry.TaskType, arguments: codec.Object, began: float
    ) -> Outcome:
        connection, has_returned = connections[DEFAULT_DB_ALIAS], False
        session = None
        try:
            with transaction.atomic():
                session, depth = connection.connection, django_internals.atomic_depth(connection)
                try:
                    outcome = self._call(task, task_type, arguments, began)
                except (Retry, Ended) as request:
                    if self.stopped_for:
                        raise
                    if not (outcome := self._outcome_of(task, request)).is_progress:
                        raise Ended(outcome) from None
                if django_internals.atomic_depth(connection) != depth:
                    raise transaction.TransactionManagementError("The task left a transaction open.")
                if _has_nothing_to_commit(connection):
                    return outcome  # So it is settled with the others of its claim.
                has_returned = not (
                    transaction.get_rollback() or db.dialect().transaction_has_failed(session)
                )
                if not settle_in_task_transaction(self._complete_outcome(outcome, began, False)):
                    transaction.set_rollback(True)
                elif outcome.status is RunStatus.CANCELLED:
                    # It was cancelled just before its Retry. The record keeps the old arguments, so with
                    # these writes committed, a retry by hand would make them a second time.
                    transaction.set_rollback(True)
                    return outcomes.cancelled(task)
        except Error as error:
            if session is None:  # The transaction could not begin, and so neither did the body.
                if db_errors.is_transient(error):
                    return outcomes.without_database(task, error)
                raise
            # If the connection broke during the COMMIT, we cannot know whether that took effect. If it did,
            # the task's row is gone and this outcome is refused. If not, the task has to run again.
            if not (connection.connection is session and connection.is_usable()):
                return outcomes.crashed(task, "its database connection broke", own=not has_returned)
            if has_returned and db_errors.is_transient(error) and not db_errors.is_read_only(error):
                return outcomes.crashed(task, f"the database gave up its transaction ({error})", own=False)
            raise
        return outcome

    def _begin(self, task: ClaimedTask, task_type: registry.TaskType, began: float) -> None:
        options = task.options
        traits = (options.on_crash == "fail") * AT_MOST_ONCE + task_type.only_waits * WAITS
        context.running.set(task)
        if isinstance(task_type, RunsSteps):
            step_runner.set(_InlineSteps(self))
        self.task, self.is_interruptible = task, True
        self.row.begin(task.id, task.token, began, timeout_of(options, task_type), traits)

    def _end(self) -> None:
        with self._lock:
            self.is_interruptible = False
        self.task = None
        self.row.end()

    def _succeeded(self, task: ClaimedTask, result: object) -> Outcome:
        if self.stopped_for:
            raise Interrupted  # The task swallowed it.
        if result is None:
            return Outcome(task, SUCCEEDED)
        stored = codec.encode(result, "result")
        return Outcome(task, SUCCEEDED, encryption.encrypt(stored) if task.options.encrypt else stored)

    def _outcome_of(self, task: ClaimedTask, error: BaseException) -> Outcome:
        if self.stopped_for:
            outcome = stopped(task, self.stopped_for)
            outcome.traceback = outcomes.given_up(task, error).traceback
            return outcome
        if isinstance(error, checkpoints.LacksKey):
            return outcomes.left_to_others(task, str(error))
        if checkpoints.is_hand_over(error):
            return outcomes.handed_over(task)
        return outcomes.postponed(task, error) if isinstance(error, Retry) else outcomes.failed(task, error)

    def _complete_outcome(self, outcome: Outcome, began: float, left_open: object) -> Outcome:
        self.stopped_for = None
        if left_open and not outcome.error:
            outcome = outcomes.failed(
                outcome.task, "The task left a transaction open, which was rolled back."
            )
        if outcome.task.options.encrypt:
            outcomes.encrypt_outcome(outcome)
        outcome.task.loops = ()  # They refer to the task, and the garbage collector does not look into tasks.
        if outcome.next_attempt and outcome.task.reported:
            outcome.next_attempt.progress = as_stored(*outcome.task.reported)
        outcome.started, outcome.duration = began + db.clock_offset, time.monotonic() - began
        return outcome


def timeout_of(options: TaskOptions, task_type: registry.TaskType | None = None) -> float | None:
    timeout = options.timeout or (task_type.default_timeout if task_type else None)
    if options.atomic and not timeout and connections[DEFAULT_DB_ALIAS].vendor == "sqlite":
        return SQLITE_ATOMIC_TIMEOUT
    return timeout


def stopped(task: ClaimedTask, reason: Reason) -> Outcome:
    if reason is Reason.TIMEOUT:
        if isinstance(task_type := registry.lookup(task.type), TimesItsSteps):
            return outcomes.step_timed_out(task)
        timeout = timeout_of(task.options, task_type)
        # An upkeep process that was spawned does not know the worker's own time limit.
        error = f"Timed out after {timeout:g} s." if timeout else "Timed out."
        return outcomes.failed(task, error, RunStatus.TIMED_OUT)
    if reason is Reason.SHUTDOWN:
        return outcomes.crashed(task, "its worker was shut down", own=False)
    return outcomes.cancelled(task)  # Without the lock, any outcome will be refused.


def _type_to_run(task: ClaimedTask) -> registry.TaskType:
    if task.cancelled:
        raise Ended(outcomes.cancelled(task))
    if task.attempt > task.attempts:
        raise Ended(outcomes.given_up(task, "Worker lost: its last lock expired.", RunStatus.LOST))
    task_type = registry.lookup(task.type)
    if task_type is None or (task_type.is_coroutine and not event_loop.is_possible()):
        raise Ended(outcomes.left_to_others(task))
    if task.owner_kind and drafts.is_draft(task):
        raise Ended(drafts.completed(task))
    return task_type


def _has_nothing_to_commit(connection: BaseDatabaseWrapper) -> bool:
    is_untouched = db.dialect().transaction_is_open(connection.connection) is False
    return is_untouched and not (
        connection.get_rollback() or any(django_internals.commit_callbacks(connection))
    )


def _wait_for_permit(task: ClaimedTask, permit: Permit) -> float:
    """Return the time of the start, since waiting for a rate counts against no timeout."""
    if not permit.wait():
        raise Ended(outcomes.not_started(task))
    return time.monotonic()


def _decrypted_arguments(task: ClaimedTask, task_type: registry.TaskType) -> codec.Object:
    """A worker that lacks the key is like one that lacks the type. If no other comes, a retry still works."""
    try:
        encryption.require_keys()
        arguments = _decode_arguments(task.clear_data)
        fits = task_type.misfit(arguments, task) is None
    except MissingKey as error:
        raise Ended(outcomes.left_to_others(task, str(error))) from None
    if not fits:  # The reason may quote an argument.
        raise Ended(outcomes.left_to_others(task, f"Its encrypted arguments do not fit {task.type}."))
    return arguments


def _arguments(task: ClaimedTask, task_type: registry.TaskType) -> codec.Object:
    if task.options.encrypt:
        return _decrypted_arguments(task, task_type)
    try:
        arguments = _decode_arguments(task.data)
    except msgspec.DecodeError as error:
        raise Ended(outcomes.given_up(task, f"The task's data is not a JSON object: {error}.")) from None
    if why := task_type.misfit(arguments, task):
        raise Ended(outcomes.left_to_others(task, why))
    return arguments


def _signal_start(task: ClaimedTask) -> None:
    """In an atomic task, a receiver's query that fails must not break the task's transaction."""
    with transaction.atomic() if task.options.atomic else nullcontext():
        answers = signals.task_started.send_robust(task.type, task_id=task.id, attempt=task.attempt)
        if task.options.atomic and any(isinstance(answer, Exception) for _, answer in answers):
            transaction.set_rollback(True)


def _end_forked_child(error: BaseException) -> NoReturn:
    """A task's child has a copy of the claim, and would go on to run and settle it beside its parent."""
    code = error.code if isinstance(error, SystemExit) else error
    if not isinstance(code, int | None):
        traceback.print_exception(error)
        code = 1
    os._exit(code or 0)


def _ends_the_process(error: BaseException) -> bool:
    """Tell an order to shut down from a task that merely calls sys.exit()."""
    if threading.current_thread() is not threading.main_thread():
        return False  # It would end only this thread, whose runner would stay busy for ever.
    ctrl_c = (
        type(error) is KeyboardInterrupt and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    return ctrl_c or isinstance(error, WorkerShutdown | WorkerTerminate)


class _InlineSteps:
    """The `StepRunner` of one attempt. It is made, and used, on the task's thread."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._interrupt_thread = runner.interrupt

    def call(self, step: Callable[[], object]) -> object:
        # While an `async def` workflow runs, an order to stop cancels its coroutine. That would not reach a
        # plain step, which runs on this thread.
        runner, outer = self._runner, self._runner.interrupt
        try:
            runner.interrupt = self._interrupt_thread
            # An order that came just before this has cancelled the coroutine, and is not given again. The
            # step would run to its end, however long that takes.
            if runner.stopped_for:
                raise Interrupted
            return runner.result_of(step())
        finally:
            runner.interrupt = outer

    def timeout_of(self, options: TaskOptions) -> float | None:
        return timeout_of(options)

    def set_timeout(self, seconds: float | None) -> None:
        self._runner.row.set_timeout(seconds)
