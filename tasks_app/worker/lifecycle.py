"""Joining a Celery worker as it starts, and following it as it stops."""

import sys
import time
from functools import partial
from typing import Any

from celery import bootsteps, signals
from celery.apps.worker import Worker as CommandLineWorker
from celery.concurrency import get_implementation, prefork, solo
from celery.utils.text import str_to_list

from tasks_app.celery import durability
from tasks_app.celery.routes import belfry_queue
from tasks_app.celery.running import workers
from tasks_app.core import django_internals, registry
from tasks_app.observability import tracing
from tasks_app.worker import hosts, pool_internals
from tasks_app.worker.board import Stopping
from tasks_app.worker.bootsteps import Prefork, SharedProcess, Solo
from tasks_app.worker.supervisor import UpkeepSupervisor

# The modules of the pools that can run Belfry's tasks, besides prefork and solo.
SHARING_POOLS = ("celery.concurrency.thread", "celery.concurrency.gevent")
LOOK_SECONDS = 0.1


def join(worker: Any, options: dict[str, Any]) -> None:
    """Make a Celery worker, started with these command-line options, serve Belfry's queues."""
    # A broker in memory is a sign of a test too, but not in a worker that was started by its command.
    may_be_test = django_internals.is_under_test() or not isinstance(worker, CommandLineWorker)
    if may_be_test and durability.is_off_for_tests(worker.app):
        return
    registry.discover()
    pool = get_implementation(worker.pool_cls)
    shares_process = any(base.__module__ in SHARING_POOLS for base in pool.__mro__)
    if not (shares_process or issubclass(pool, prefork.TaskPool | solo.TaskPool)):
        workers.join_without_claiming(worker)
        return
    workers.join(worker)
    wait_for_broker_for_ever(worker.app)
    _outlive_full_redis(worker.app)
    worker.belfry_step = (
        SharedProcess if shares_process else Solo if issubclass(pool, solo.TaskPool) else Prefork
    )
    worker.app.steps["worker"].update([Presence, worker.belfry_step])
    worker.belfry = UpkeepSupervisor(
        worker.hostname,
        queues=_queue_names(options.get("queues")),
        excluded=_queue_names(options.get("exclude_queues")),
        spares_worker=shares_process,
    )
    signals.celeryd_after_setup.connect(_open)
    signals.worker_ready.connect(_outlive_killed_processes)
    signals.worker_shutdown.connect(_close)


def wait_for_broker_for_ever(app: Any) -> None:
    """Unless the project has chosen a limit. After Celery's 100 tries, stored tasks would stop too."""
    app.conf.finalize()
    chosen = app.conf.without_defaults()
    if not any(name.upper().endswith("BROKER_CONNECTION_MAX_RETRIES") for name in chosen):
        app.conf.broker_connection_max_retries = None


class Presence(bootsteps.StartStopStep):
    """Tells the board how the worker is stopping. It hears of that before the pool does."""

    name = "belfry.Presence"
    requires = ("celery.worker.components:Pool", "celery.worker.autoscale:WorkerComponent")

    def include_if(self, parent: Any) -> bool:
        return hasattr(parent, "belfry")

    def create(self, parent: Any) -> None:
        supervisor: UpkeepSupervisor = parent.belfry
        supervisor.worker.concurrency = parent.max_concurrency or parent.concurrency
        self._board = supervisor.make_board()
        if parent.task_events:
            self._board.monitored_until = sys.maxsize
        pool_internals.on_cold_shutdown(parent, partial(self._stop_cold, parent))
        signals.worker_shutting_down.connect(self.close)

    def start(self, parent: Any) -> None:
        if parent.belfry.worker.celery_queues is None:  # A test's `start_worker` has no set-up to follow.
            _open(parent)

    def close(self, parent: Any = None, **_: Any) -> None:
        self._board.stopping = self._board.stopping or Stopping.WARM

    def terminate(self, parent: Any) -> None:
        self._board.stopping = Stopping.COLD

    def _stop_cold(self, parent: Any) -> None:
        self.close()
        deadline = time.monotonic() + parent.app.conf.worker_soft_shutdown_timeout
        while self._board.running() and time.monotonic() < deadline:
            time.sleep(LOOK_SECONDS)
        self.terminate(parent)


def _queue_names(option: Any) -> list[str]:
    """Celery's default queue, whatever it is called, stands for Belfry's too."""
    names = list(str_to_list(option) or ())
    return [*dict.fromkeys([*names, *map(belfry_queue, names)])]


def _open(instance: Any, **_: Any) -> None:
    workers.match_queues(instance.belfry.worker, instance.app)
    tracing.join_sdks()  # Before the forks, so that no first task waits for the imports.
    instance.belfry.open()


def _outlive_full_redis(app: Any) -> None:
    """Celery takes the refusal of a Redis that has no memory left for a wrong set-up, and would end."""
    if str(app.conf.broker_read_url).startswith(("redis", "sentinel")):
        app.conf.broker_channel_error_retry = True


def _outlive_killed_processes(sender: Any, **_: Any) -> None:
    if isinstance(sender.pool, prefork.TaskPool):
        pool_internals.outlive_killed_processes(sender.pool)


def _close(sender: Any, **_: Any) -> None:
    if hasattr(sender, "belfry"):
        hosts.close_process()
        sender.belfry.close()
        workers.leave()
