"""Settling the attempts of processes that will never report. A process is known by its tokens' prefix."""

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from django.db.models import Exists, F, Q, QuerySet
from django.db.models.functions import Now

from tasks_app import conf
from tasks_app.core import registry, retries
from tasks_app.engine.claiming import marks
from tasks_app.engine.database import db
from tasks_app.engine.rings import wakeups
from tasks_app.engine.settling.settle import settle_with_retries
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.engine.tasks.claimed import ClaimedTask
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.models import RunStatus, TaskRun, Worker, WorkerTask
from tasks_app.models.tasks import RUNNING

HAND_LOCK_TIMEOUT = timedelta(minutes=5)
FEW_SUSPECTS = 16


class Crash(NamedTuple):
    """What is known of how a process ended."""

    cause: str
    suspects: Collection[int] | None = None  # The tasks that can have caused it. None stands for any.
    stopped: Callable[[ClaimedTask], Outcome | None] = lambda task: None  # For one that was told to stop.


def claimed_by(worker: str) -> QuerySet[WorkerTask]:
    return WorkerTask.objects.filter(RUNNING, worker=worker)


def claimed_by_silent_workers() -> QuerySet[WorkerTask]:
    long_ago = Now() - timedelta(seconds=conf.LOCK_TIMEOUT.value)
    return WorkerTask.objects.filter(RUNNING, worker__isnull=False, lock_time__lt=long_ago).exclude(
        worker__in=Worker.objects.alive().values("id")
    )


def rescue_from_silent_workers(judge: str) -> None:
    """Only for a worker whose own heartbeats have been getting through for a whole lock timeout."""
    # The judge may have checked its own heartbeats, and then been cut off from the database together with all
    # the others. Once it is back, they would all look silent. So the query also requires that it looks alive.
    orphans = claimed_by_silent_workers().filter(Exists(Worker.objects.alive().filter(id=judge)))
    stopping = orphans.filter(worker__in=Worker.objects.filter(is_stopping=True).values("id"))
    told_to_stop = token_prefixes(stopping)
    for prefix in token_prefixes(orphans):
        if prefix in told_to_stop:
            rescue(
                orphans,
                prefix,
                Crash("its worker was told to stop, and was killed before it had stopped", suspects=()),
            )
        else:
            rescue(orphans, prefix, Crash("its worker fell silent"))


def free_expired_hand_locks() -> None:
    """Free the tasks that were locked by hand and then left. Each such lock has cost an attempt."""
    silent = Q(lock_update_time__lte=Now() - HAND_LOCK_TIMEOUT) | Q(lock_update_time__isnull=True)
    expired = WorkerTask.objects.filter(RUNNING, silent, worker__isnull=True)
    with db.transaction():
        rows = list(expired.select_for_update(skip_locked=True).values_list("id", "lock_token", "queue"))
        for task_id, token, queue in rows:
            WorkerTask.objects.filter(id=task_id).update(attempt=F("attempt") + 1, is_retry=True)
            task_locks.unlock([task_id], token or 0)
            wakeups.ring(queue)


def token_prefixes(tasks: QuerySet[WorkerTask]) -> set[int]:
    with db.transaction(on_indexes=True):
        tokens = tasks.values_list("lock_token", flat=True).distinct()
        return {task_locks.prefix_of(token) for token in tokens if token}


def rescue(tasks: QuerySet[WorkerTask], prefix: int, crash: Crash) -> bool:
    """Settle the attempts of one process, all or none. Return False if one of their rows is locked."""
    theirs = tasks.filter(lock_token__range=task_locks.tokens_with(prefix))
    with db.transaction():
        # Since the caller chose these tasks, their worker may have sent a heartbeat or settled some. So the
        # caller's condition is part of the statement that locks them, or we would take a living worker's.
        rows = theirs.select_for_update(skip_locked=True).values_list("lock_token", "id", "lock_time")
        locked, taken_at = defaultdict(list), {}
        for token, task_id, lock_time in rows:
            locked[token or 0].append(task_id)
            taken_at[task_id] = lock_time
        if sum(map(len, locked.values())) < theirs.count():
            return False
        marked = marks.take_over(
            [task for token, ids in locked.items() for task in task_locks.read_claimed(ids, token)]
        )
        for token, ids in task_locks.by_token(marked.unstarted).items():
            task_locks.unlock(ids, token)
        for queue in {task.options.queue for task in marked.unstarted}:
            wakeups.ring(queue)
        lost, now = _outcomes(marked.unknown, crash), db.now()
        for outcome in lost:  # Nobody timed it, so it lasted from its claim until it was found out.
            if outcome.duration is None and (began := taken_at[outcome.task.id]):
                outcome.started, outcome.duration = began.timestamp(), (now - began).total_seconds()
        settle_with_retries(marked.ended + lost)
    return True


def _outcomes(lost: list[ClaimedTask], crash: Crash) -> list[Outcome]:
    suspects = {task.id for task in lost} if crash.suspects is None else {*crash.suspects}
    count = len(suspects)
    if count > FEW_SUSPECTS:  # Keeping so many apart slows them down, so it waits for a second crash.
        before = TaskRun.objects.filter(task_id__in=db.id_list([*suspects]), status=RunStatus.LOST)
        suspects = {*before.values_list("task_id", flat=True)}

    def crashed(task: ClaimedTask) -> Outcome:
        if task.id not in suspects:
            return outcomes.crashed(task, crash.cause, own=False)
        return outcomes.crashed(task, crash.cause, own=count == 1, at_once=_next_at_once(task, count))

    # A task that was killed for its timeout may have a backoff function, which is users' code.
    with retries.without_waiting_long():
        return [crash.stopped(task) or crashed(task) for task in lost]


def _next_at_once(task: ClaimedTask, suspects: int) -> int:
    """How many may share a process with a suspect from now on, itself included.

    A few suspects run alone, so that the next crash names the culprit. Hundreds of slow tasks would block
    their queue that way, so each crash only halves their number. Those that share no process are quick.
    """
    if suspects <= FEW_SUSPECTS:
        return 1
    per_process = task.options.per_process
    # A type that cannot be loaded fails when it is run, and must not stop a rescue.
    with suppress(Exception):
        if not per_process and (known := registry.lookup(task.type)):
            per_process = known.options.per_process
    return max(min(per_process or 1, suspects) // 2, 1)
