"""Running worker tasks by hand: lock one, show signs of life, and delete it when it is done."""

import time
from collections import defaultdict
from collections.abc import Collection
from datetime import timedelta

from django.db.models import Q
from django.db.models.functions import Now

from tasks_app.engine import control
from tasks_app.engine.claiming import rescue
from tasks_app.engine.claiming.claim import Claimer
from tasks_app.engine.database import db
from tasks_app.engine.settling.settle import settle
from tasks_app.engine.tasks import outcomes, task_locks
from tasks_app.exceptions import InvalidInput
from tasks_app.models import FutureTask, RunStatus, Worker, WorkerTask
from tasks_app.models.tasks import RUNNING
from tasks_app.scheduler_db import arguments
from tasks_app.schedules.errors import shown

CLEANUP_AGE = timedelta(days=7)

# The keys under which this process has locked tasks. The original's heartbeat and delete name no holder,
# so this is how they can tell that a lock has since gone to another.
_keys_used: dict[int, int] = {}


def task_lock(task_id: int, node_id: int, pid: int) -> bool:
    """Take a task, which workers then leave alone, at the cost of an attempt. Return whether you hold it.

    A task with no attempt left fails, on record. One whose limit is full cannot be taken.
    """
    key = arguments.lock_key(node_id, pid)
    tasks = WorkerTask.objects.filter(id=arguments.identifier("task_id", task_id), cancelled=False)
    with db.transaction():
        # A worker's row is left unlocked, or the worker would wait for the caller's commit.
        task = tasks.filter(worker=None).defer("data").select_for_update().first()
        if task is None or not (task.lock_key == key if task.lock_token else _take(task.pk, key)):
            return False
    _keys_used[task.pk] = key
    return True


def task_lock_update(task_ids: Collection[int], node_id: int | None = None, pid: int | None = None) -> bool:
    """Renew locks that were taken by hand, except those that have gone from you to another holder."""
    if not isinstance(task_ids, Collection) or isinstance(task_ids, str | bytes) or not task_ids:
        raise InvalidInput(f"task_ids must be a list of at least one id, not {shown(task_ids)}.")
    ids = [arguments.identifier("A task id", task_id) for task_id in task_ids]
    by_key = defaultdict(list)
    for task_id in ids:
        by_key[_callers_key(task_id, node_id, pid)].append(task_id)
    for key, held in by_key.items():
        by_hand = WorkerTask.objects.filter(RUNNING, id__in=db.id_list(held), worker=None)
        (by_hand if key is None else by_hand.filter(lock_key=key)).update(lock_update_time=Now())
    return True


def task_delete(task_id: int, node_id: int | None = None, pid: int | None = None) -> bool:
    """Remove a task, interrupting a worker that runs it. Its history shows it as cancelled.

    The result is True even for an unknown id. It is False, and the task stays, if your lock on it has gone
    to another holder.
    """
    task_id = arguments.identifier("task_id", task_id)
    own_key = _callers_key(task_id, node_id, pid)
    with db.transaction():
        keys = WorkerTask.objects.filter(id=task_id).values_list("lock_key", flat=True)
        # A worker's row is left unlocked, or the worker would wait for the caller's commit.
        key = keys.filter(worker__isnull=False).first() or keys.select_for_update().first()
        if key and own_key and key != own_key:
            return False
        if key is not None or FutureTask.objects.filter(id=task_id, is_retry=True).exists():
            control.cancel([task_id])
    _keys_used.pop(task_id, None)
    return True


def task_unlock_expired() -> bool:
    """Free the tasks that were locked by hand and have had no heartbeat for 300 s. Workers do this too."""
    rescue.free_expired_hand_locks()
    return True


def task_cleanup() -> bool:
    """Fail, on record, the tasks that were locked 7 days ago or more and whose holders are silent."""
    beating = Q(lock_update_time__gt=Now() - rescue.HAND_LOCK_TIMEOUT) | Q(
        worker__in=Worker.objects.alive().values("id")
    )
    stale = WorkerTask.objects.filter(RUNNING, lock_time__lte=Now() - CLEANUP_AGE).exclude(beating)
    with db.transaction():
        for task_id, token in list(stale.select_for_update(skip_locked=True).values_list("id", "lock_token")):
            _give_up(
                task_id, token or 0, f"it was locked for {CLEANUP_AGE.days} days, and its holder is silent"
            )
    return True


def _take(task_id: int, key: int) -> bool:
    if not (task := Claimer(worker=None).claim_by_id(task_id, key)):
        return False
    if task.attempt > task.attempts:
        _give_up(task.id, task.token, "its last lock expired")
        return False
    time.sleep(task.permit.delay if task.permit else 0)
    return True


def _give_up(task_id: int, token: int, cause: str) -> None:
    [task] = task_locks.read_claimed([task_id], token)
    settle([outcomes.given_up(task, f"Worker lost: {cause}.", RunStatus.LOST)])


def _callers_key(task_id: int, node_id: int | None, pid: int | None) -> int | None:
    return _keys_used.get(task_id) if node_id is None and pid is None else arguments.lock_key(node_id, pid)
