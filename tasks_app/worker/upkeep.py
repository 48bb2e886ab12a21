"""The process that keeps a worker honest and its queues moving.

Its main thread watches the pool processes, a second does the rounds in the database, and a third does
the chores that may take long. It is a process because a task can keep any thread from running.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tasks_app.engine import db, future, hooks, queues, rescue, wakeups
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.dialects import FUTURE, TASKS
from tasks_app.engine.gate.waking import Waker
from tasks_app.engine.heartbeat import Heartbeat
from tasks_app.engine.outcomes import Outcome, crashed
from tasks_app.engine.vacuum import vacuum_hot_tables
from tasks_app.models import Worker
from tasks_app.worker.board import Reason
from tasks_app.worker.execute import stopped
from tasks_app.worker.watch import Watch

LOOK_SECONDS = 0.1
ROUND_SECONDS = 0.25
SWEEP_SECONDS = 1.0
VACUUM_SECONDS = 2.0
FAREWELL_SECONDS = 5.0

logger = logging.getLogger("belfry")


class Upkeep:
    def __init__(self, worker: Worker, folder: Path) -> None:
        self._worker = worker
        self._watch = Watch(folder)
        self._heartbeat = Heartbeat(worker)
        self._wake = threading.Event()
        self._leaving = threading.Event()
        self._next_sweep = 0.0
        self._waker = Waker()

    def run(self, on_duty: Callable[[], bool], *, does_chores: bool) -> None:
        rounds = threading.Thread(target=self._do_rounds, name="rounds", daemon=True)
        rounds.start()
        if does_chores:
            threading.Thread(target=self._do_chores, name="chores", daemon=True).start()
        while on_duty() and rounds.is_alive():
            if self._watch.look():
                self._wake.set()
            time.sleep(LOOK_SECONDS)
        if os.getppid() != self._worker.pid:
            self._bury_the_pool()
        self._leaving.set()
        self._wake.set()
        rounds.join(FAREWELL_SECONDS)

    def _bury_the_pool(self) -> None:
        """The worker is dead. Nothing of it may go on running once its tasks are given to others."""
        for watched in self._watch.living():
            watched.kill("its worker has died")
        time.sleep(LOOK_SECONDS)
        self._watch.look()

    def _do_rounds(self) -> None:
        while not self._leaving.is_set():
            self._wake.clear()
            self._wake.wait(_contained(self._round) or ROUND_SECONDS * 4)
        _contained(self._rescue_own)
        _contained(self._heartbeat.sign_off)

    def _round(self) -> float:
        """Do what is due, and return the seconds until the next round."""
        just_beat = self._heartbeat.beat_if_due()
        sweep = time.monotonic() >= self._next_sweep
        if sweep:
            self._next_sweep = time.monotonic() + SWEEP_SECONDS
        now, next_due, any_ready, any_running = self._survey()
        self._pass_on_orders()
        if self._watch.dead() or (sweep and any_running):
            self._rescue_own()
        if any_running and just_beat:
            rescue.free_expired_hand_locks()
            if self._heartbeat.may_judge_others:
                rescue.rescue_from_silent_workers()
        pause = min(self._waker.tend(), ROUND_SECONDS)
        if any_ready:
            for queue in filter(self._worker.serves, queues.with_ready_tasks()):
                wakeups.ring(queue)
        if next_due is None:
            return pause
        wait = (db.to_datetime(next_due) - db.to_datetime(now)).total_seconds()
        if wait > 0:
            return min(wait + 0.001, pause)
        return 0.001 if future.move_due() else pause

    def _survey(self) -> db.Row:
        """One look at the head of each index, which is all that an idle round costs."""
        return db.probe(f"""
            SELECT {db.dialect().now},
                   (SELECT execution_time FROM {FUTURE} ORDER BY 1 LIMIT 1),
                   (SELECT queue FROM {TASKS} WHERE lock_token IS NULL AND NOT parked ORDER BY 1 LIMIT 1),
                   (SELECT type FROM {TASKS} WHERE lock_token IS NOT NULL ORDER BY 1 LIMIT 1)
        """)[0]

    def _pass_on_orders(self) -> None:
        """Stop the running tasks that have been cancelled, or whose locks are no longer theirs."""
        busy = [(watched, *watched.board.current()[:2]) for watched in self._watch.living()]
        if not (busy := [entry for entry in busy if entry[2]]):
            return
        among = db.among([task_id for _, _, task_id in busy])
        rows = db.query(f"SELECT id, lock_token, cancelled FROM {TASKS} WHERE id {among}")
        cancelled = {(token, task_id): flag for task_id, token, flag in rows}
        for watched, token, task_id in busy:
            if watched.board.current()[:2] != (token, task_id):
                continue
            if (token, task_id) not in cancelled:
                watched.stop(token, task_id, Reason.LOCK_LOST)
            elif cancelled[token, task_id]:
                watched.stop(token, task_id, Reason.CANCEL)

    def _rescue_own(self) -> None:
        dead = self._watch.dead()
        boards = {watched.board.token: watched.board for watched in dead}

        def verdict(lost: list[ClaimedTask]) -> list[Outcome]:
            board = boards.get(lost[0].token) if lost else None
            reason, culprit = (board.stop_order(), board.current()[1]) if board else (None, 0)
            return [
                stopped(task, reason)
                if reason and task.id == culprit
                else crashed(task, "its process died", own=len(lost) == 1)
                for task in lost
            ]

        rescue.rescue_own(
            self._worker.id, lambda: {each.board.token for each in self._watch.living()}, verdict
        )
        for watched in dead:
            self._watch.forget(watched)

    def _do_chores(self) -> None:
        periods = {vacuum_hot_tables: VACUUM_SECONDS, **hooks.chores}
        due = dict.fromkeys(periods, 0.0)
        while not self._leaving.wait(max(min(due.values()) - time.monotonic(), 0)):
            chore = min(due, key=due.__getitem__)
            _contained(chore)
            due[chore] = time.monotonic() + periods[chore]


def _contained(duty: Callable[[], float | None]) -> float | None:
    """No failure ends upkeep: the duty simply comes up again."""
    try:
        return duty()
    except db.OUTAGES as error:
        logger.warning("Upkeep cannot use the database: %s", error)
    except Exception:
        logger.exception("Upkeep failed in %s.", duty.__name__)
    db.disconnect()
    return None
