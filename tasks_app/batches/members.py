"""Keeping a batch's counter as members join, end and are retried, and ending the batch.

Whoever adds members holds a shared lock on the batch's row. Ending it takes that row if it is free, and then
counts again. So a batch cannot end while members are on their way, and nobody waits for an adder.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import msgspec
from django.db.models import QuerySet
from django.db.models.functions import Now
from django.db.models.signals import post_delete
from django.dispatch import receiver

from tasks_app.batches import counters
from tasks_app.batches.counters import Counts
from tasks_app.engine import control, duties
from tasks_app.engine.database import db
from tasks_app.engine.enqueueing.enqueue import enqueue_all
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks.new_tasks import NewTask, Owner, with_encryption
from tasks_app.engine.tasks.outcomes import Outcome
from tasks_app.exceptions import NotFound, WrongState
from tasks_app.models import FutureTask, RunStatus, TaskBatch, TaskRun, WorkerTask
from tasks_app.models.batches import CANCELLING
from tasks_app.models.tasks import BATCH, ENCRYPTED

Status = TaskBatch.Status

WAITER = "belfry.wait_for_batch"
CANCEL_ROWS = 10_000

_COUNTED_AS: dict[str, str] = {RunStatus.SUCCEEDED: "succeeded", RunStatus.CANCELLED: "cancelled"}

# Each says whether a batch whose members have all succeeded is about to get another, such as a chord's body.
expecting_member: list[Callable[[TaskBatch], bool]] = []


def key(batch_id: int) -> str:
    return f"{BATCH}:{batch_id}"


def counts(batch_ids: Collection[int]) -> dict[int, Counts]:
    return dict(zip(batch_ids, counters.counts([*map(key, batch_ids)]), strict=True))


def start_map(name: str, run_id: int, calls: Iterable[NewTask]) -> int:
    """Store a batch whose members are numbered, in the caller's transaction, and return its id."""
    pk = TaskBatch.objects.create(name=name, is_map=True, workflow_run_id=run_id).pk
    enqueue_all([msgspec.structs.replace(call, owner=Owner(BATCH, pk, n)) for n, call in enumerate(calls)])
    counters.arm(key(pk))
    return pk


def join(batch_id: int, count: int, may_refuse: bool) -> None:
    """Count new members. If the batch is over and they may not be refused, it goes on."""
    db.take_write_lock()
    read = f"SELECT status, is_cancelled FROM {TaskBatch._meta.db_table} WHERE id = %(id)s"
    # The row is read twice. Another transaction may be ending the batch, and the first read then waits for
    # its commit. The second is sure to see that the batch is over.
    if not (found := db.script((f"{read} {db.dialect().keep_row}", read), id=batch_id)):
        if may_refuse:
            raise NotFound(f"There is no batch {batch_id}.")
        return
    status, is_cancelled = found[-1]
    if may_refuse and (is_cancelled or status != Status.RUNNING):
        state = "was cancelled" if is_cancelled else "is over"
        raise WrongState(f"Batch {batch_id} {state}, so it takes no more members.")
    counters.add(key(batch_id), Counts(members=count))
    if status != Status.RUNNING:
        TaskBatch.objects.filter(pk=batch_id).update(status=Status.RUNNING, finished_at=None)
        counters.arm(key(batch_id))


def take_back(runs: Sequence[TaskRun]) -> None:
    """Forget how members ended, since new tasks are about to take their places."""
    for batch_id, ended in sorted(_count_by_batch((run.owner_id or 0, run.status) for run in runs).items()):
        TaskBatch.objects.filter(pk=batch_id, status=Status.CANCELLED).update(is_cancelled=False)
        join(batch_id, 0, may_refuse=False)
        counters.add(key(batch_id), Counts(-ended.total(), **{name: -n for name, n in ended.items()}))


@owners.handler(BATCH)
def _members_ended(endings: list[Outcome]) -> None:
    for batch_id, ended in _count_by_batch(
        [(each.task.owner_id or 0, each.status) for each in endings]
    ).items():
        counters.add(key(batch_id), Counts(**ended))


def _count_by_batch(statuses: Iterable[tuple[int, str]]) -> dict[int, Counter[str]]:
    by_batch: dict[int, Counter[str]] = defaultdict(Counter)
    for (batch_id, status), count in Counter(statuses).items():
        by_batch[batch_id][_COUNTED_AS.get(status, "failed")] += count
    return by_batch


@counters.on_end(BATCH)
def _end(ended_key: str) -> bool:
    pk = int(ended_key.removeprefix(f"{BATCH}:"))
    row = TaskBatch.objects.filter(pk=pk)
    if not (batch := row.select_for_update(skip_locked=True).first()):
        return not row.exists()
    if (total := counts([pk])[pk]).pending:
        return False
    status = _final_status(batch, total)
    if status == Status.SUCCEEDED and any(expects(batch) for expects in expecting_member):
        return False
    due = {"on_finish": batch.on_finish}
    if status == Status.SUCCEEDED:
        due["on_success"] = batch.on_success
    calls = {when: _callback(batch, stored) for when, stored in due.items() if stored}
    enqueued = batch.enqueued_callbacks or {}
    for (when, call), task_id in zip(calls.items(), enqueue_all([*calls.values()]), strict=True):
        enqueued[when] = {"type": call.type, "task_id": task_id}
    row.update(status=status, finished_at=Now(), enqueued_callbacks=enqueued or None, **dict.fromkeys(due))
    wake(FutureTask.objects.filter(type=WAITER, name=key(pk)))
    return True


def _callback(batch: TaskBatch, stored: str) -> NewTask:
    """It is there to read what the members made, so it is encrypted if any of them was."""
    call = msgspec.json.decode(stored, type=NewTask)
    inherits = call.options.encrypt is None and batch.member_runs.filter(ENCRYPTED).exists()
    return with_encryption(call) if inherits else call


def _final_status(batch: TaskBatch, total: Counts) -> Status:
    if batch.is_cancelled or (total.cancelled and not total.failed):
        return Status.CANCELLED
    return Status.FAILED if total.failed else Status.SUCCEEDED


def wake(waiters: QuerySet[FutureTask]) -> None:
    """Make sleeping tasks due now. One that is locked is skipped: it is falling due or being cancelled."""
    if ids := list(waiters.select_for_update(skip_locked=True).values_list("id", flat=True)):
        control.hasten(ids)


def cancel(batch_id: int) -> bool:
    if not TaskBatch.objects.filter(pk=batch_id, finished_at=None).update(is_cancelled=True):
        return False
    last = 0
    while ids := _live_members(batch_id, after=last):
        control.cancel(ids)
        last = ids[-1]
    return True


@duties.every(counters.SWEEP_SECONDS, if_any=[TaskBatch.objects.filter(CANCELLING)])
def _finish_cancelling() -> None:
    """The caller may have died half-way, and a member may have added another just then."""
    for batch_id in TaskBatch.objects.filter(CANCELLING).values_list("id", flat=True):
        control.cancel(_live_members(batch_id))


def _live_members(batch_id: int, after: int = 0) -> list[int]:
    wanted = {"owner_kind": BATCH, "owner_id": batch_id, "id__gt": after}
    tables = WorkerTask.objects.filter(**wanted, cancelled=False), FutureTask.objects.filter(**wanted)
    heads = (rows.order_by("id").values_list("id", flat=True)[:CANCEL_ROWS] for rows in tables)
    return sorted(task_id for head in heads for task_id in head)[:CANCEL_ROWS]


@receiver(post_delete, sender=TaskBatch)
def _forget_counter(instance: TaskBatch, **_: Any) -> None:
    counters.forget([key(instance.pk)])
