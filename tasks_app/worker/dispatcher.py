"""In the worker's main process: hearing which queues have work, and giving Belfry turns in the pool."""

from collections import Counter
from functools import partial
from typing import Any
from uuid import uuid4

from celery import bootsteps
from celery.concurrency import prefork, solo
from celery.worker import state
from kombu import Consumer, Message, Queue

from tasks_app.engine import wakeups
from tasks_app.worker import pool_internals, remote_control, turns
from tasks_app.worker.runner import TURN_SECONDS, PoolRunner
from tasks_app.worker.supervisor import Supervisor
from tasks_app.worker.turns import Settings, Turn


class Dispatcher(bootsteps.ConsumerStep):
    """Stands in the worker's line for a pool process like a Celery task's request, at most once at a time.

    So a busy worker hoards no rings, the broker's messages keep their place, and a turn costs none of the
    tracing, logging and reconnecting that surround a Celery task.
    """

    name = "belfry.Dispatcher"
    requires = ("celery.worker.consumer.tasks:Tasks",)

    def include_if(self, parent: Any) -> bool:
        return hasattr(parent.controller, "belfry")

    def create(self, parent: Any) -> None:
        self._consumer = parent
        self._supervisor: Supervisor = parent.controller.belfry
        self._board = self._supervisor.board
        self._name = uuid4().hex
        self._in_main_process = not isinstance(parent.pool, prefork.TaskPool | solo.TaskPool)
        self._runner: PoolRunner | None = None
        controller, is_prefork = parent.controller, isinstance(parent.pool, prefork.TaskPool)
        recycling = (controller.max_tasks_per_child, controller.max_memory_per_child) if is_prefork else ()
        time_limits = controller.time_limit, controller.soft_time_limit
        self._settings = Settings(
            self._supervisor.worker.id, parent.hostname, *time_limits, is_prefork, *recycling
        )

    def start(self, parent: Any) -> None:
        # Whenever Celery reconnects to the broker, it empties its line, drops without a word the turns that
        # no process has accepted yet, and starts this step again.
        self._turns: Counter[str] = Counter()
        self._fresh: dict[str, None] = {}  # Queues that have just got work go before those with a backlog.
        self._backlogged: dict[str, None] = {}
        self._in_line = False
        parent.on_task_message.add(self._note_message)
        super().start(parent)

    def stop(self, parent: Any) -> None:
        # Without a connection, as while the broker stays down, there is no consumer left to cancel.
        if parent.connection is not None:
            super().stop(parent)

    def get_consumers(self, channel: Any) -> list[Consumer]:
        name = f"{wakeups.EXCHANGE.name}.{self._name}"
        rings = Queue(name, wakeups.EXCHANGE, durable=False, exclusive=True, auto_delete=True)
        return [Consumer(channel, [rings], callbacks=[self._hear], accept=["json"], no_ack=True)]

    def _hear(self, body: object, message: Message | None = None) -> None:
        for queue in body if isinstance(body, list) else [body]:
            if (
                isinstance(queue, str)
                and queue not in self._backlogged
                and self._supervisor.worker.serves(queue)
            ):
                (self._backlogged if self._turns[queue] else self._fresh)[queue] = None
        if self._fresh or self._backlogged:
            self._board.tell_news()
            self._get_in_line()

    def _note_message(self, request: object) -> None:
        self._board.messages_wait = not self._in_main_process

    def _get_in_line(self) -> None:
        controller = self._consumer.controller
        # The solo pool's turn keeps this process from reading messages, so one may always be waiting.
        self._board.messages_wait = not self._in_main_process and (
            _messages_wait() or isinstance(controller.pool, solo.TaskPool)
        )
        self._board.queues_wait = bool(self._fresh)
        self._supervisor.demand = self._turns.total() + bool(self._fresh or self._backlogged)
        if self._in_line or self._board.stopping or not (self._fresh or self._backlogged):
            return
        if controller.autoscaler and controller.use_eventloop:
            controller.autoscaler.maybe_scale(self)
        if self._turns.total() < (1 if self._in_main_process else controller.pool.num_processes):
            self._in_line = True
            self._consumer.on_task_request(self)

    def execute_using_pool(self, pool: Any) -> None:
        """Called by Celery when a pool process is free."""
        self._in_line = False
        waiting = self._fresh or self._backlogged
        del waiting[queue := next(iter(waiting))]
        self._board.queues_wait = bool(self._fresh)
        self._turns[queue] += 1
        turn = Turn(
            self._settings,
            queue,
            seconds=0 if self._fresh or self._backlogged or _messages_wait() else TURN_SECONDS,
            with_celery_calls=self._supervisor.worker.takes_celery_calls(queue),
            is_served=self._supervisor.worker.serves(queue),
            is_monitored=remote_control.is_monitored(self._consumer),
        )
        if self._in_main_process:
            self._supervisor.runner_thread.submit(self._take_here, turn, pool)
        else:
            job = pool.apply_async(
                turns.take,
                args=(turn,),
                callback=partial(self._turn_over, queue),
                error_callback=lambda _: self._turn_over(queue, [queue]),
            )
            if job is not None:
                pool_internals.lift_time_limits(job)
        if self._fresh or self._backlogged:
            self._consumer.call_soon(self._get_in_line)

    def _take_here(self, turn: Turn, pool: Any) -> None:
        self._runner = self._runner or PoolRunner(
            self._settings.worker_id,
            self._board,
            pool,
            lambda: pool.limit - len(state.reserved_requests),
        )
        self._turn_over(turn.queue, turn.take_with(self._runner))

    def _turn_over(self, queue: str, more: list[str]) -> None:
        """May be called on any thread."""
        self._consumer.call_soon(self._after_turn, queue, more)
        if (more or self._fresh or self._backlogged) and (self._in_main_process or not self._consumer.hub):
            wakeups.ring(tuple(more) or queue)  # Only a message makes the worker's loop look.

    def _after_turn(self, queue: str, more: list[str]) -> None:
        self._turns -= Counter([queue])
        for each in more:
            self._fresh.pop(each, None)
            self._backlogged[each] = None
        self._get_in_line()


def _messages_wait() -> bool:
    return len(state.reserved_requests) > len(state.active_requests)
