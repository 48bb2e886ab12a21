"""`app.control` in the caller's process. It reaches stored calls at once, even while no worker runs."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from celery.utils.functional import maybe_list
from django.db import DatabaseError, transaction

from tasks_app.celery import database, durability
from tasks_app.celery.controlling import revocations
from tasks_app.celery.routes import belfry_queue

T = TypeVar("T")


def in_database(app: Any, action: Callable[[], T]) -> T | None:
    """Act on the stored calls, unless there can be none."""

    def attempt() -> T | None:
        try:
            with transaction.atomic():
                return action()
        except DatabaseError as error:
            if not database.cannot_take_writes(error):
                raise
        return None

    return database.in_callers_transaction(attempt) if durability.is_on(app) else None


def revoke(send: Callable[..., Any], control: Any, task_id: Any, *args: Any, **options: Any) -> Any:
    terminate = options.get("terminate", args[1:2] == (True,))
    in_database(control.app, lambda: revocations.revoke(maybe_list(task_id) or (), terminate=terminate))
    return send(control, task_id, *args, **options)


def revoke_by_stamps(send: Callable[..., Any], control: Any, headers: Any, *args: Any, **options: Any) -> Any:
    terminate = options.get("terminate", args[1:2] == (True,))
    in_database(control.app, lambda: revocations.revoke_by_stamps(headers, terminate=terminate))
    return send(control, headers, *args, **options)


def purge_stored(app: Any, queues: Iterable[str]) -> int:
    return in_database(app, lambda: revocations.purge([*map(belfry_queue, queues)])) or 0


def purge(purge_broker: Callable[..., int], control: Any, *args: Any, **options: Any) -> int:
    return purge_stored(control.app, control.app.amqp.queues.consume_from) + (
        purge_broker(control, *args, **options) or 0
    )
