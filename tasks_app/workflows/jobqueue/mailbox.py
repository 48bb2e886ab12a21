"""Receiving messages outside a Celery worker, under the engine's locks by hand."""

import threading
import time
from datetime import timedelta

from django.db.models import F
from django.db.models.functions import Now

from tasks_app.engine.claiming import rescue
from tasks_app.engine.claiming.claim import Claimer, OneTask, Remainder
from tasks_app.engine.database import db
from tasks_app.engine.database.dialects import FUTURE, READY_ORDER, TASKS
from tasks_app.engine.enqueueing import future
from tasks_app.engine.gate import waking
from tasks_app.engine.settling.settle import settle_with_retries
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import Retry
from tasks_app.models import WorkerTask
from tasks_app.workflows import messages

RENEW_SECONDS = rescue.HAND_LOCK_TIMEOUT.total_seconds() / 10


class Delivery:
    """A message in hand. Its lock is renewed until it is settled or dropped."""

    def __init__(self, task: ClaimedTask) -> None:
        self.task = task
        self._started, self._began = db.now().timestamp(), time.monotonic()
        self._over = threading.Event()
        threading.Thread(target=self._renew, name="belfry-delivery", daemon=True).start()

    def settle(self, outcome: Outcome) -> None:
        outcome.started, outcome.duration = self._started, time.monotonic() - self._began
        if again := outcome.next_attempt:  # It did not crash, so it gets back what `_claim` set aside.
            again.attempts, again.crashes = again.attempts or self.task.attempts, self.task.crashes
        settle_with_retries([outcome])
        self.drop()

    def fail(self, error: Exception) -> None:
        if isinstance(error, Retry):
            self.settle(outcomes.postponed(self.task, error))
        else:
            self.settle(outcomes.failed(self.task, error))

    def requeue(self, delay: timedelta = timedelta(0)) -> None:
        self.fail(Retry(delay))

    def drop(self) -> None:
        """Let the lock run out, after which the message is delivered again."""
        self._over.set()

    def _renew(self) -> None:
        ours = WorkerTask.objects.filter(id=self.task.id, lock_token=self.task.token)
        while not self._over.wait(RENEW_SECONDS):
            db.retry_through_outages(lambda: ours.update(lock_update_time=Now()))
            db.disconnect()


def receive(queue: str) -> Delivery | None:
    """Take the next message for a queue, of any priority. It does the duties that no worker may be doing."""
    task_type, addresses = messages.type_for(queue), (f"{queue}.high", queue, f"{queue}.low")
    is_due, is_stuck, *heads = _survey(task_type, addresses)
    if is_due:
        future.move_due()
    hopeful = [address for address, head in zip(addresses, heads, strict=True) if head or is_due]
    task = next(filter(None, (_claim(task_type, address) for address in hopeful)), None)
    if task is None:
        if is_stuck:
            rescue.free_expired_hand_locks()
            waking.wake_all()
        return None
    delivery = Delivery(task)
    if task.attempt > task.attempts:
        delivery.settle(outcomes.crashed(task, "its last lock expired", own=True))
        return receive(queue)
    if task.permit and not task.permit.wait():
        delivery.settle(outcomes.not_started(task))
        return receive(queue)
    return delivery


def _survey(task_type: str, addresses: tuple[str, str, str]) -> db.Row:
    """One look at a few indexes, which is all that an empty mailbox costs."""
    sql, mine = db.dialect(), f"FROM {TASKS} WHERE type = %(type)s"
    ready = f"{mine} AND lock_token IS NULL AND NOT parked"
    head = f"(SELECT id {ready} AND queue = %({{}})s ORDER BY {READY_ORDER} LIMIT 1)"
    statement = f"""
        SELECT (SELECT execution_time FROM {FUTURE} ORDER BY 1 LIMIT 1) <= {sql.now},
               EXISTS (SELECT 1 {mine} AND lock_token IS NOT NULL) OR EXISTS (SELECT 1 {mine} AND parked),
               {head.format("high")}, {head.format("plain")}, {head.format("low")}
    """
    high, plain, low = addresses
    return db.probe(statement, type=task_type, high=high, plain=plain, low=low)[0]


def _claim(task_type: str, address: str) -> ClaimedTask | None:
    claimer = Claimer(worker=None, only_type=task_type)
    while True:
        with db.transaction(on_indexes=True):
            claim = claimer.claim(address, task_locks.new_token(), OneTask())
            for task in claim.tasks:
                if task.options.on_crash == "rerun" and task.crashes + 1 < outcomes.MAX_CRASHES:
                    # A lock by hand that runs out costs an attempt, and a crash should cost none.
                    ours = WorkerTask.objects.filter(id=task.id)
                    ours.update(attempts=F("attempts") + 1, crashes=F("crashes") + 1)
                return task
        if claim.remainder is not Remainder.MORE or not claim.handled:
            return None
