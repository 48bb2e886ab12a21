"""Running one task, and turning whatever it does into an outcome."""

import os
import signal
import time
import traceback
from types import CoroutineType, FrameType
from typing import Any, NoReturn

import msgspec
from billiard.common import terminate_handler_fired  # type: ignore[attr-defined]
from celery.exceptions import WorkerShutdown, WorkerTerminate
from django.db import DEFAULT_DB_ALIAS, connections, transaction

from tasks_app import signals
from tasks_app.api import context
from tasks_app.core import codec, registry
from tasks_app.core.options import TaskOptions
from tasks_app.engine import db, hooks, outcomes
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.outcomes import Outcome
from tasks_app.engine.settle import settle
from tasks_app.exceptions import Interrupted, Retry
from tasks_app.models import RunStatus
from tasks_app.worker.board import Board, Reason
from tasks_app.worker.coroutines import CoroutineRun

# On SQLite an atomic task keeps every other writer waiting.
SQLITE_ATOMIC_TIMEOUT = 10.0

_decode_arguments = msgspec.json.Decoder(dict[str, Any]).decode


def timeout_of(options: TaskOptions, task_type: registry.TaskType | None) -> float | None:
    timeout = options.timeout or (task_type.default_timeout if task_type else None)
    if options.atomic and not timeout and connections[DEFAULT_DB_ALIAS].vendor == "sqlite":
        return SQLITE_ATOMIC_TIMEOUT
    return timeout


def stopped(task: ClaimedTask, reason: Reason) -> Outcome:
    if reason is Reason.TIMEOUT:
        timeout = timeout_of(task.options, registry.lookup(task.type))
        return outcomes.failed(task, f"Timed out after {timeout:g} s.", RunStatus.TIMED_OUT)
    return outcomes.cancelled(task)  # Without the lock, any outcome will be refused.


class Executor:
    """Runs tasks on the calling thread, showing each on the board."""

    def __init__(self, board: Board) -> None:
        self.board = board
        self._pid = os.getpid()
        self._interruptible = False
        self._stopped_for: Reason | None = None
        self._coroutine: CoroutineRun | None = None
        self._connection = connections[DEFAULT_DB_ALIAS]
        self._transaction_is_open = db.dialect().transaction_is_open

    def on_stop_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self._interruptible and (reason := self.board.stop_order()):
            self._interruptible = False
            self._stopped_for = reason
            if self._coroutine is None:
                raise Interrupted(reason.name.lower())
            self._coroutine.cancel()

    def execute(self, task: ClaimedTask, clock_offset: float) -> Outcome:
        """Run the task. The outcome of an atomic success is settled already, which its `run_id` shows."""
        if task.cancelled:
            return outcomes.cancelled(task)
        if task.attempt > task.attempts:
            return outcomes.given_up(task, "Worker lost: its last lock expired.", RunStatus.LOST)
        in_callers_transaction = self._connection.in_atomic_block
        began = time.monotonic()
        try:
            task_type = registry.lookup(task.type)
            if task_type is None:
                return outcomes.unknown_type(task)
            options = task.options
            if task.permit:
                if not task.permit.wait():
                    return outcomes.missed_its_turn(task)
                began = time.monotonic()  # Waiting for its turn counts against no timeout.
            if options.atomic:
                outcome = self._run_atomically(task, task_type, options, began, clock_offset)
            else:
                outcome = self._run(task, task_type, options, began)
        except BaseException as error:
            if _ends_the_process(error):
                raise
            outcome = self._outcome_of(task, error)
        self._stopped_for = None
        if not in_callers_transaction and self._left_a_transaction_open() and not outcome.error:
            outcome = outcomes.failed(task, "The task left a transaction open, which was rolled back.")
        outcome.started, outcome.duration = began + clock_offset, time.monotonic() - began
        return outcome

    def _run(
        self, task: ClaimedTask, task_type: registry.TaskType, options: TaskOptions, began: float
    ) -> Outcome:
        try:
            arguments = _decode_arguments(task.data)
        except msgspec.DecodeError as error:
            return outcomes.given_up(task, f"The task's data is not a JSON object: {error}.")
        if signals.task_started.receivers:
            signals.task_started.send_robust(task.type, task_id=task.id, attempt=task.attempt)
        timeout = timeout_of(options, task_type)
        outer = context.running.set(task)
        try:
            self._interruptible = True
            self.board.begin(task.id, began + timeout if timeout else 0)
            result = None
            with hooks.wrapped(hooks.around_attempt, task):
                result = task_type.call(arguments)
                if isinstance(result, CoroutineType):
                    self._coroutine = CoroutineRun(result)
                    result = self._coroutine.result()
            if os.getpid() != self._pid:
                raise SystemExit
        except BaseException as error:
            if os.getpid() != self._pid:
                _end_forked_child(error)
            raise
        finally:
            self._interruptible = False
            self._coroutine = None
            self.board.end()
            context.running.reset(outer)
        if self._stopped_for:
            raise Interrupted  # The task swallowed it.
        return Outcome(task, RunStatus.SUCCEEDED, None if result is None else codec.encode(result, "result"))

    def _run_atomically(
        self,
        task: ClaimedTask,
        task_type: registry.TaskType,
        options: TaskOptions,
        began: float,
        offset: float,
    ) -> Outcome:
        outermost, session = not self._connection.in_atomic_block, self._connection.connection
        try:
            with transaction.atomic():
                depth = len(self._connection.atomic_blocks)
                outcome = self._run(task, task_type, options, began)
                if len(self._connection.atomic_blocks) != depth:
                    raise transaction.TransactionManagementError("The task left a transaction open.")
                outcome.started, outcome.duration = began + offset, time.monotonic() - began
                if outermost:
                    db.guard_transaction()
                if not settle([outcome]):
                    transaction.set_rollback(True)
        except db.OUTAGES:
            if self._connection.connection is session and self._connection.is_usable():
                raise
            # Either all of it was committed, and this outcome will be refused, or none of it was.
            return outcomes.crashed(task, "its database connection broke", own=True)
        return outcome

    def _outcome_of(self, task: ClaimedTask, error: BaseException) -> Outcome:
        self.board.end()
        if self._stopped_for:
            db.disconnect()  # The interruption may have cut a conversation with the database short.
            outcome = stopped(task, self._stopped_for)
            outcome.traceback = outcomes.given_up(task, error).traceback
            return outcome
        if isinstance(error, Retry):
            return outcomes.postponed(task, error)
        return outcomes.failed(task, error)

    def _left_a_transaction_open(self) -> bool:
        """Leave the next task a clean connection, whatever this one did to it."""
        connection = self._connection
        on_the_wire = self._transaction_is_open(connection.connection) if connection.connection else False
        left_open = bool(on_the_wire) or connection.in_atomic_block
        if left_open or on_the_wire is None or not connection.autocommit:
            db.disconnect()
        return left_open


def _end_forked_child(error: BaseException) -> NoReturn:
    """A task's child has a copy of the claim, and would go on to run and settle it beside its parent."""
    code = error.code if isinstance(error, SystemExit) else error
    if not isinstance(code, int | None):
        traceback.print_exception(error)
        code = 1
    os._exit(code or 0)


def _ends_the_process(error: BaseException) -> bool:
    """Tell an order to shut down from a task that merely calls sys.exit()."""
    ctrl_c = (
        type(error) is KeyboardInterrupt and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    return ctrl_c or terminate_handler_fired() or isinstance(error, WorkerShutdown | WorkerTerminate)
