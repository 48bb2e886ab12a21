"""Where the upkeep process begins. If it is spawned, this is imported before Django is set up."""

import logging
import os
import signal
from typing import Any, NamedTuple

import django
from celery import Celery
from django.apps import apps

from tasks_app.worker.board import Board


class Orders(NamedTuple):
    name: str
    worker: dict[str, Any]  # The fields of its row.
    board: Board
    does_duties: bool
    spares_worker: bool


def main(app: Celery, orders: Orders) -> None:
    # Signals to the whole group are for the worker. Upkeep is needed until its last task ends.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_IGN)
    try:
        if not apps.ready:
            app.set_current()
            app.set_default()
            django.setup()
            app.log.setup(
                int(os.environ.get("CELERY_LOG_LEVEL") or logging.WARNING),
                os.environ.get("CELERY_LOG_FILE") or None,
            )
        run_here(orders)
    except BaseException:
        logging.getLogger("belfry").exception("Upkeep failed.")
    finally:
        os._exit(0)


def run_here(orders: Orders) -> None:
    from tasks_app.engine import receivers
    from tasks_app.engine.database import connection
    from tasks_app.engine.publisher import publisher
    from tasks_app.models import Worker
    from tasks_app.worker import events
    from tasks_app.worker.upkeep import Upkeep

    worker, board = Worker(**orders.worker), orders.board
    if worker.pid != os.getpid():
        events.set_hostname(orders.name)
    Upkeep(worker, board, spares_worker=orders.spares_worker).run(
        is_needed=lambda: not board.is_closed,
        is_orphan=lambda: worker.pid not in (os.getppid(), os.getpid()),
        does_duties=orders.does_duties,
    )
    receivers.flush()
    publisher.flush()
    connection.close_idle()
