"""Ending the attempts of holders that will never report."""

from collections.abc import Callable
from datetime import timedelta

from django.db.models import F, Q, QuerySet
from django.db.models.functions import Now

from tasks_app import conf
from tasks_app.engine import claimed, db, outcomes, wakeups
from tasks_app.engine.claimed import ClaimedTask
from tasks_app.engine.outcomes import Outcome
from tasks_app.engine.settle import settle_surely
from tasks_app.models import Worker, WorkerTask
from tasks_app.models.tasks import RUNNING

HAND_LOCK_TIMEOUT = timedelta(minutes=5)


Verdict = Callable[[list[ClaimedTask]], list[Outcome]]


def rescue_own(worker: str, living: Callable[[], set[int]], verdict: Verdict) -> None:
    """Rescue those of a worker's claims whose tokens none of its living processes shows."""
    mine = WorkerTask.objects.filter(RUNNING, worker=worker)
    # In this order: a process shows its token before it claims, and until it has settled.
    for token in _tokens(mine) - living():
        _rescue(mine, token, verdict)


def held_by_silent_workers() -> QuerySet[WorkerTask]:
    long_ago = Now() - timedelta(seconds=conf.LOCK_TIMEOUT.value)
    return WorkerTask.objects.filter(RUNNING, worker__isnull=False, lock_time__lt=long_ago).exclude(
        worker__in=Worker.objects.alive().values("id")
    )


def rescue_from_silent_workers() -> None:
    """Only for a worker whose own heartbeats have been getting through for a whole lock timeout."""
    orphans = held_by_silent_workers()
    for token in _tokens(orphans):
        _rescue(
            orphans,
            token,
            lambda lost: [
                outcomes.crashed(task, "its worker fell silent", own=len(lost) == 1) for task in lost
            ],
        )


def free_expired_hand_locks() -> None:
    """Free the tasks that were locked by hand and then left. Each such lock has cost an attempt."""
    silent = Q(lock_update_time__lte=Now() - HAND_LOCK_TIMEOUT) | Q(lock_update_time__isnull=True)
    expired = WorkerTask.objects.filter(RUNNING, silent, worker__isnull=True)
    with db.transaction():
        rows = list(expired.select_for_update(skip_locked=True).values_list("id", "lock_token", "queue"))
        for task_id, token, queue in rows:
            WorkerTask.objects.filter(id=task_id).update(attempt=F("attempt") + 1, is_retry=True)
            claimed.unlock([task_id], token or 0)
            wakeups.ring(queue)


def _tokens(tasks: QuerySet[WorkerTask]) -> set[int]:
    with db.transaction(on_indexes=True):
        return {token for token in tasks.values_list("lock_token", flat=True).distinct() if token}


def _rescue(tasks: QuerySet[WorkerTask], token: int, verdict: Verdict) -> None:
    with db.transaction():
        # The condition is checked again under the lock, since the holder may just have come back.
        still = tasks.filter(lock_token=token).select_for_update(skip_locked=True)
        lost = claimed.held(list(still.values_list("id", flat=True)), token)
        settle_surely(verdict(lost))
