"""The process that keeps a worker honest and its queues moving.

Its main thread is the watchdog, a second sends heartbeats, a third does the rounds in the database, a fourth
listens for rings, and others do the features' duties. It is a process because a task can keep any thread from
running.
"""

import threading
import time
from collections.abc import Callable

from tasks_app.engine import queues
from tasks_app.engine.claiming import rescue
from tasks_app.engine.claiming.rescue import Crash
from tasks_app.engine.database import db
from tasks_app.engine.database.connection import engine_connection_as_default
from tasks_app.engine.database.dead_rows import FullScans
from tasks_app.engine.database.dialects import FUTURE, TASKS
from tasks_app.engine.enqueueing import future
from tasks_app.engine.gate.waking import Waker
from tasks_app.engine.heartbeat import Heartbeat
from tasks_app.models import Worker
from tasks_app.worker import duty_threads, listening
from tasks_app.worker.board import WAITS, Board, ProcessRows, Reason
from tasks_app.worker.duty_threads import run_and_log_errors
from tasks_app.worker.execute import stopped
from tasks_app.worker.watchdog import Watchdog

LOOK_SECONDS = 0.1
ROUND_SECONDS = 0.25
SWEEP_SECONDS = 1.0
FAREWELL_SECONDS = 5.0


class Upkeep:
    def __init__(self, worker: Worker, board: Board, *, spares_worker: bool = False) -> None:
        self._worker = worker
        self._board = board
        self._watchdog = Watchdog(board, worker.pid if spares_worker else None)
        self._heartbeat = Heartbeat(worker)
        self._served = listening.ServedQueues(board, worker)
        self._wake = threading.Event()
        self._leaving = threading.Event()
        self._has_left = threading.Event()
        self._has_beaten = threading.Event()  # Since the last round.
        self._next_sweep = 0.0
        self._waker = Waker()
        self._full_scans = FullScans()

    def run(self, is_needed: Callable[[], bool], is_orphan: Callable[[], bool], *, does_duties: bool) -> None:
        heartbeats = threading.Thread(target=self._send_heartbeats, name="belfry-heartbeat", daemon=True)
        rounds = threading.Thread(target=self._do_rounds, name="belfry-rounds", daemon=True)
        rings = threading.Thread(target=listening.listen, args=[self._served, self._leaving], daemon=True)
        threads = heartbeats, rounds, rings
        for thread in threads:
            thread.start()
        if does_duties:
            threading.Thread(target=duty_threads.run_duties, args=[self._leaving], daemon=True).start()
        while is_needed() and not is_orphan() and all(thread.is_alive() for thread in threads):
            if self._watchdog.look() or bool(self._board.stopping) != self._worker.is_stopping:
                self._wake.set()
            time.sleep(LOOK_SECONDS)
        if is_orphan():
            # Nothing of a dead worker may go on running once its tasks are given to others.
            self._watchdog.kill_all("its worker has died", FAREWELL_SECONDS)
        self._watchdog.look()
        self._leaving.set()
        self._wake.set()
        deadline = time.monotonic() + FAREWELL_SECONDS
        rounds.join(FAREWELL_SECONDS)
        self._has_left.set()
        heartbeats.join(deadline - time.monotonic())

    def _send_heartbeats(self) -> None:
        """If anything else delayed this thread, other workers would take over tasks that are doing well."""
        # It keeps one connection throughout, since a server that has run out would not give it another.
        with engine_connection_as_default():
            while not self._has_left.wait(run_and_log_errors(self._beat) or ROUND_SECONDS * 4):
                pass
            run_and_log_errors(self._heartbeat.sign_off)

    def _beat(self) -> float:
        """Return the seconds until the next heartbeat."""
        self._heartbeat.beat()
        self._has_beaten.set()
        self._wake.set()
        return self._heartbeat.seconds_until_due

    def _do_rounds(self) -> None:
        while not self._leaving.is_set():
            self._wake.clear()
            self._wake.wait(run_and_log_errors(self._round) or ROUND_SECONDS * 4)
        run_and_log_errors(self._rescue_own)

    def _round(self) -> float:
        """Do what is due, and return the seconds until the next round."""
        if not self._heartbeat.has_begun:  # The first heartbeat makes the worker's row.
            return ROUND_SECONDS
        if just_beat := self._has_beaten.is_set():
            self._has_beaten.clear()
        if self._board.stopping and not self._worker.is_stopping:
            Worker.objects.filter(id=self._worker.id).update(is_stopping=True)
            self._worker.is_stopping = True
        sweep = time.monotonic() >= self._next_sweep
        if sweep:
            self._next_sweep = time.monotonic() + SWEEP_SECONDS
        now, next_due, *for_waker, any_ready, any_running = self._survey()
        self._pass_on_orders()
        if self._watchdog.dead() or (sweep and any_running):
            self._rescue_own()
        if just_beat and (any_running or self._full_scans.are_slow):
            rescue.free_expired_hand_locks()
            if self._heartbeat.may_rescue_others:
                rescue.rescue_from_silent_workers(judge=self._worker.id)
        pause = min(self._waker.wake_due(*for_waker), ROUND_SECONDS)
        if any_ready:
            self._served.mark_ready(queues.with_ready_tasks())  # A ring can be lost.
        if next_due is None:
            return pause
        wait = (db.to_datetime(next_due) - db.to_datetime(now)).total_seconds()
        if wait > 0:
            return min(wait + 0.001, pause)
        return 0.001 if future.move_due() else pause

    def _survey(self) -> db.Row:
        """One look at the head of each index, which is all that an idle round costs."""
        next_due = f"SELECT execution_time FROM {FUTURE} ORDER BY 1 LIMIT 1"
        times = f"SELECT {db.dialect().now}, ({next_due}), {self._waker.survey()}"
        if not self._full_scans.is_due:
            return *db.probe(times)[0], None, None
        ready = f"SELECT queue FROM {TASKS} WHERE lock_token IS NULL AND NOT parked ORDER BY 1 LIMIT 1"
        running = f"SELECT type FROM {TASKS} WHERE lock_token IS NOT NULL ORDER BY 1 LIMIT 1"
        return self._full_scans.query(lambda: db.probe(db.Preparable(f"{times}, ({ready}), ({running})")))[0]

    def _pass_on_orders(self) -> None:
        """Stop the running tasks that have been cancelled, or whose locks are no longer theirs."""
        a_moment_ago = time.monotonic() - LOOK_SECONDS  # Quicker tasks are over before an order could come.
        running = [
            (watched, task)
            for watched in self._watchdog.living()
            for task in watched.rows.running()
            if task.began < a_moment_ago
        ]
        if not running:
            return
        among = db.among([task.id for _, task in running])
        rows = db.query(f"SELECT id, lock_token, cancelled FROM {TASKS} WHERE id {among}")
        cancelled = {(token, task_id): flag for task_id, token, flag in rows}
        for watched, task in running:
            # A task may have ended and been settled since we read the board, and then has no row either. So
            # we ask the board again, or the order would replace one that is meant for the runner's next task.
            if cancelled.get((task.token, task.id), True) and watched.rows.row(task.row_number).shows(task):
                watched.stop(task, Reason.CANCEL if (task.token, task.id) in cancelled else Reason.LOCK_LOST)

    def _rescue_own(self) -> None:
        dead = self._watchdog.dead()
        crashes = {watched.rows.token_prefix: self._crash_of(watched.rows) for watched in dead}
        mine = rescue.claimed_by(self._worker.id)
        # The database is read first, and the board second. A process shows its prefix on the board from
        # before it claims until it has settled. In the other order, it could claim between our two reads,
        # and we would find its tasks without their prefix on the board, and take it for dead.
        abandoned = rescue.token_prefixes(mine)
        abandoned -= {rows.token_prefix for rows in self._board.processes()} - crashes.keys()
        for prefix in abandoned:
            if not rescue.rescue(mine, prefix, crashes.get(prefix, Crash("its process died"))):
                dead = [watched for watched in dead if watched.rows.token_prefix != prefix]
        for watched in dead:
            self._watchdog.forget(watched)

    def _crash_of(self, rows: ProcessRows) -> Crash:
        running = rows.running()
        orders = {task.id: reason for task in running if (reason := rows.row(task.row_number).stop_order())}
        # A process that was ended for a task, or with its worker, was not crashed by any other.
        suspects = (
            set()
            if orders or self._board.stopping
            else {each.id for each in running if not each.traits & WAITS}
        )
        return Crash(
            "its process died",
            suspects if running or self._board.stopping else None,
            lambda task: stopped(task, orders[task.id]) if task.id in orders else None,
        )
