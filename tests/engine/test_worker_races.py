"""Moments too short to meet with a real worker, staged with its parts."""

import threading
import time
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from django.utils import timezone

from tasks_app.engine.claiming import rescue
from tasks_app.engine.claiming.claim import Claimer, OneTask
from tasks_app.engine.settling.settle import settle_with_retries
from tasks_app.engine.tasks import task_locks
from tasks_app.engine.tasks.new_tasks import NewTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import RunStatus, Worker, WorkerTask
from tasks_app.worker.board import Board, Reason
from tasks_app.worker.execute import stopped
from tasks_app.worker.hosts import OwnThread
from tasks_app.worker.loop import Loop
from tasks_app.worker.supervisor import UpkeepSupervisor
from tasks_app.worker.watchdog import Watchdog
from tests.sample.basics import add

pytestmark = pytest.mark.once


def claim_one():
    [task] = Claimer("test").claim("default", task_locks.new_token(), OneTask()).tasks
    return task


def test_a_loop_keeps_its_claims_until_the_monitor_has_settled_them():
    board = Board("test", 1)
    loop = Loop(board, OwnThread(board))
    [rows] = board.processes()
    board.stopping, rows.token_prefix = True, 1
    running = threading.Thread(target=loop.run)

    with loop._monitor.claim_lock:
        running.start()
        running.join(0.2)
        assert rows.token_prefix
    running.join()

    assert not rows.token_prefix


def test_a_process_whose_stuck_task_ended_with_its_turn_may_work_again():
    board = Board("test", 1)
    rows, watchdog = board.join(), Watchdog(board)
    row = rows.new_row()
    rows.token_prefix = 1
    row.begin(1, 1, time.monotonic(), None, 0)
    [watched] = watchdog.living()
    watched.kill = lambda why: None
    watched._grace_ends[1, 1] = 0
    watchdog.look()
    assert rows.stuck == 1

    row.end()
    rows.token_prefix = 0
    watchdog.look()

    assert rows.stuck == 0


def test_an_upkeep_process_that_cannot_be_replaced_at_once_is_replaced_later():
    supervisor = UpkeepSupervisor("test")
    replacement = SimpleNamespace(is_alive=bool, join=supervisor._closing.set)
    supervisor._start_upkeep = MagicMock(side_effect=[BlockingIOError(), replacement])

    supervisor._keep(SimpleNamespace(is_alive=bool, join=lambda: None))

    assert supervisor._start_upkeep.call_count == 2


def test_a_timeout_is_recorded_by_an_upkeep_that_does_not_know_the_limit(db):
    add.enqueue(1)

    assert stopped(claim_one(), Reason.TIMEOUT).status == RunStatus.TIMED_OUT


def test_a_worker_that_has_stalled_itself_judges_nobody(db):
    long_ago, handle = timezone.now() - timedelta(hours=1), add.enqueue(1)
    Worker.objects.create(id="stalled", pid=1, last_seen=long_ago)
    WorkerTask.objects.update(lock_token=1, worker="stalled", lock_time=long_ago)

    rescue.rescue_from_silent_workers(judge="stalled")
    assert handle.status == "running"

    rescue.rescue_from_silent_workers(judge=Worker.objects.create(id="well", pid=2).id)
    assert handle.status != "running"


def test_an_outcome_that_cannot_be_stored_sends_nothing(db):
    handle = add.enqueue(1)
    task = claim_one()
    task.sends, task.exit_code = [NewTask(add.type, "{}", task.options)], "no number"
    task.output = object()

    settle_with_retries([Outcome(task, RunStatus.SUCCEEDED)])

    assert handle.status == "failed"
    assert not WorkerTask.objects.exists()
