"""Celery's remote control, as Flower and `inspect` use it, extended to the tasks in the database."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from celery.utils.functional import maybe_list
from celery.utils.time import rate
from django.db import Error

from tasks_app.celery import database
from tasks_app.celery.backend import Backend
from tasks_app.celery.controlling import inspection, revocations
from tasks_app.celery.routes import belfry_queue
from tasks_app.celery.running import forwarding
from tasks_app.core.notation import FLOWER_ID_PREFIX, parse_id
from tasks_app.engine import control
from tasks_app.engine.database import db_errors
from tasks_app.engine.database.connection import close_idle, engine_connection_as_default
from tasks_app.engine.gate import overrides
from tasks_app.models import Worker
from tasks_app.worker.board import boards

T = TypeVar("T")
Command = Callable[..., Any]

# Flower asks for events every five seconds, unless it is catching up, and does not say when it leaves.
MONITOR_SILENCE_SECONDS = 120.0
KEEP_SESSION_SECONDS = 10.0

logger = logging.getLogger("belfry")

_is_closing_due = False
RETRY_ONCE = {"max_retries": 1, "interval_start": 0, "interval_step": 0}
EXTENSIONS: dict[str, Command] = {}


def extend(commands: dict[str, Command]) -> None:
    for name, extension in EXTENSIONS.items():
        commands[name] = partial(_answer, extension, commands[name])


def with_our_counts(send: Command, *args: Any, **fields: Any) -> Any:
    """A worker's heartbeat says how many tasks it is running, and has started."""
    if "processed" in fields:
        for board in boards.values():
            fields["active"] += len(board.running())
            fields["processed"] += board.started()
        # If a heartbeat is the first to find the broker down, Celery retries it for ever on the main thread.
        # Until the broker is back, a solo pool would run nothing, and no process would be replaced.
        fields.setdefault("retry_policy", RETRY_ONCE)
    return send(*args, **fields)


def _extends(*names: str) -> Callable[[Command], Command]:
    """Register what answers a command. It gets Celery's own answer as a function, and Belfry's worker."""

    def register(extension: Command) -> Command:
        EXTENSIONS.update(dict.fromkeys(names, extension))
        return extension

    return register


def _answer(extension: Command, celerys: Command, state: Any, **arguments: Any) -> Any:
    if not (supervisor := getattr(state.consumer.controller, "belfry", None)):
        return celerys(state, **arguments)
    return extension(partial(celerys, state), supervisor.worker, state, **arguments)


@_extends("enable_events")
def _enable_events(celerys: Command, worker: Worker, state: Any) -> Any:
    board = boards[worker.id]
    board.monitored_until = max(board.monitored_until, int(time.monotonic() + MONITOR_SILENCE_SECONDS))
    return celerys()


@_extends("revoke")
def _revoke(
    celerys: Command, worker: Worker, state: Any, task_id: Any, terminate: bool = False, **more: Any
) -> Any:
    ids = [str(each) for each in maybe_list(task_id) or ()]
    with _on_a_kept_session(state):
        running = _cancel(ids, terminate=terminate)
    # Celery would take a call that runs here for one that waits, and store it as revoked.
    others = [each for each in ids if each not in running]
    answer = _with_states_together(state, others, partial(celerys, terminate=terminate, **more))
    return {"ok": f"terminate: {', '.join(running)}"} if terminate and running else answer


@_extends("terminate")
def _terminate(celerys: Command, worker: Worker, state: Any, task_id: Any, **more: Any) -> Any:
    ids = [str(each) for each in maybe_list(task_id) or ()]
    with _on_a_kept_session(state):
        running = _cancel(ids, terminate=True)
    answer = _with_states_together(state, ids, partial(celerys, **more))
    return {"ok": f"terminate: {', '.join(running)}"} if running else answer


def _with_states_together(state: Any, ids: list[str], celerys: Command) -> Any:
    """Celery reads and writes the state of one call after another, while the worker does nothing else."""
    if not (ids and isinstance(backend := state.app.backend, Backend)):
        return celerys(task_id=ids)
    answer = None

    def together() -> None:
        nonlocal answer
        with backend.together(ids):
            answer = celerys(task_id=ids)

    with _on_a_kept_session(state):
        _unless_outage(together, None)
    return answer or celerys(task_id=ids)


@contextmanager
def _on_a_kept_session(state: Any) -> Iterator[None]:
    """A main process closes its session after each use. But revocations may come by the thousand."""
    global _is_closing_due
    with engine_connection_as_default():
        yield
    if os.getpid() == database.forking_pid and not _is_closing_due:
        _is_closing_due = True
        state.consumer.timer.call_after(KEEP_SESSION_SECONDS, _close_kept_session)


def _close_kept_session() -> None:
    global _is_closing_due
    if _is_closing_due:
        _is_closing_due = False
        close_idle()


os.register_at_fork(before=_close_kept_session)  # A pool process must inherit no session.


def _cancel(ids: list[str], *, terminate: bool) -> set[str]:
    ours = {
        each: parse_id(each.removeprefix(FLOWER_ID_PREFIX))
        for each in ids
        if each.startswith(FLOWER_ID_PREFIX)
    }

    def cancel() -> set[str]:
        control.cancel([*filter(None, ours.values())])
        return revocations.revoke([each for each in ids if not ours.get(each)], terminate=terminate)

    return _unless_outage(cancel, set())


@_extends("revoke_by_stamped_headers")
def _revoke_by_stamps(celerys: Command, worker: Worker, state: Any, headers: Any, **more: Any) -> Any:
    stamps = dict(each.split("=")[:2] for each in headers) if isinstance(headers, list) else headers
    _unless_outage(partial(revocations.revoke_by_stamps, stamps, terminate=bool(more.get("terminate"))), None)
    return celerys(headers=headers, **more)


@_extends("active", "dump_active")
def _active(celerys: Command, worker: Worker, state: Any, safe: bool = False, **more: Any) -> Any:
    return celerys(safe=safe, **more) + database.outside_task_transaction(
        lambda: inspection.active(_started(state), safe=safe)
    )


@_extends("reserved", "dump_reserved")
def _reserved(celerys: Command, worker: Worker, state: Any, **more: Any) -> Any:
    return celerys(**more) + database.outside_task_transaction(lambda: inspection.waiting(worker))


@_extends("scheduled", "dump_schedule")
def _scheduled(celerys: Command, worker: Worker, state: Any, **more: Any) -> Any:
    return celerys(**more) + database.outside_task_transaction(lambda: inspection.scheduled(worker))


@_extends("query_task")
def _query_task(celerys: Command, worker: Worker, state: Any, ids: Any, **more: Any) -> Any:
    return celerys(ids=ids, **more) | database.outside_task_transaction(
        lambda: inspection.find(worker, _started(state), maybe_list(ids) or ())
    )


@_extends("rate_limit")
def _rate_limit(
    celerys: Command, worker: Worker, state: Any, task_name: str, rate_limit: Any, **more: Any
) -> Any:
    answer = celerys(task_name=task_name, rate_limit=rate_limit, **more)
    if "ok" in answer:
        per_second = rate(rate_limit)
        database.outside_task_transaction(
            lambda: overrides.set_pace(task_name, 1 / per_second if per_second else 0)
        )
    return answer


def _started(state: Any) -> inspection.Started:
    offset = time.time() - time.monotonic()
    running = state.consumer.controller.belfry.board.running()
    return {task.id: inspection.Start(pid, task.began + offset) for pid, task in running}


@_extends("stats")
def _stats(celerys: Command, worker: Worker, state: Any, **more: Any) -> Any:
    stats = celerys(**more)
    return {**stats, "total": {**stats["total"], "belfry": state.consumer.controller.belfry.board.started()}}


@_extends("active_queues")
def _active_queues(celerys: Command, worker: Worker, state: Any) -> Any:
    return [{**queue, forwarding.CLAIMS: True} for queue in celerys()]


@_extends("add_consumer")
def _add_consumer(celerys: Command, worker: Worker, state: Any, queue: str, **more: Any) -> Any:
    name = belfry_queue(queue)
    worker.excluded_queues = _without(worker.excluded_queues, name)
    worker.queues = worker.queues and [*_without(worker.queues, name), name]
    worker.celery_queues = [*_without(worker.celery_queues, name), name]
    _save_queues(worker)
    boards[worker.id].ready_queues.add([name])
    return celerys(queue=queue, **more)


@_extends("cancel_consumer")
def _cancel_consumer(celerys: Command, worker: Worker, state: Any, queue: str, **more: Any) -> Any:
    name = belfry_queue(queue)
    worker.excluded_queues = [*_without(worker.excluded_queues, name), name]
    _save_queues(worker)
    return celerys(queue=queue, **more)


def _without(queues: Iterable[str] | None, name: str) -> list[str]:
    return [queue for queue in queues or () if queue != name]


def _save_queues(worker: Worker) -> None:
    def save() -> None:  # Upkeep makes the row, but may not have got to it yet.
        fields = ["queues", "excluded_queues", "celery_queues"]
        Worker.objects.bulk_create(
            [worker], update_conflicts=True, unique_fields=["id"], update_fields=fields
        )

    _unless_outage(save, None)
    boards[worker.id].show_served_queues(worker)


def _unless_outage(action: Callable[[], T], otherwise: T) -> T:
    """The rest of a command, which concerns the broker's messages, must work all the same."""
    try:
        return database.outside_task_transaction(action)
    except Error as error:
        if not db_errors.is_transient(error):
            raise
        logger.error("A remote command has not reached the tasks in the database: %s", error)
        return otherwise
