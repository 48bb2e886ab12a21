"""What users and operators can ask of a task, and do to it."""

import time
from collections.abc import Collection
from datetime import timedelta
from enum import StrEnum
from functools import partial

import msgspec
from django.db import connection, transaction
from django.db.models.functions import Now

from tasks_app import conf
from tasks_app.core import features
from tasks_app.core.options import TaskOptions
from tasks_app.engine import duties, hooks
from tasks_app.engine.database import bulk, chunked, db
from tasks_app.engine.database.dialects import FUTURE, RUNS, TASKS, as_json
from tasks_app.engine.enqueueing import future
from tasks_app.engine.enqueueing.enqueue import enqueue, enqueue_all
from tasks_app.engine.gate import uniqueness, unused_turns, waking
from tasks_app.engine.rings import wakeups
from tasks_app.engine.settling import history
from tasks_app.engine.settling.settle import settle
from tasks_app.engine.tasks import checkpoints, memberships, outcomes, task_locks
from tasks_app.engine.tasks.new_tasks import NewTask, Owner, with_keys
from tasks_app.exceptions import BelfryError, WrongState
from tasks_app.models import CancelRequest, FutureTask, TaskRun, WorkerTask
from tasks_app.models.runs import FAILURES, UNREPEATABLE

CANCEL_CHUNK = 2000
RETRY_CHUNK = 900
REQUEST_SECONDS = 2.0


class TaskStatus(StrEnum):
    SCHEDULED = "scheduled"
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    FORWARDED = "forwarded"  # Handed to the broker, for a worker that does not read the database.
    UNKNOWN = "unknown"  # Never committed, or its history has been purged.

    @property
    def is_live(self) -> bool:
        return self in (TaskStatus.SCHEDULED, TaskStatus.WAITING, TaskStatus.RUNNING)


def status_of(task_id: int) -> TaskStatus:
    # One statement, so that a task on its way from one table to another is found in one of them.
    statement = f"""
        SELECT coalesce(
            (SELECT CASE WHEN lock_token IS NULL THEN 'waiting' ELSE 'running' END
             FROM {TASKS} WHERE id = %(id)s),
            (SELECT 'scheduled' FROM {FUTURE} WHERE id = %(id)s),
            (SELECT max(status) FROM {RUNS} WHERE task_id = %(id)s AND final),
            'unknown')
    """
    status = db.query(statement, id=task_id)[0][0]
    return TaskStatus.FAILED if status in FAILURES else TaskStatus(status)


def id_for(external_id: str) -> int | None:
    """Return the latest task with this external id."""
    looks = [
        f"SELECT {column} AS id FROM {table} WHERE external_id = %(external_id)s"
        for table, column in ((TASKS, "id"), (FUTURE, "id"), (RUNS, "task_id"))
    ]
    task_id: int | None = db.query(
        f"SELECT max(id) FROM ({' UNION ALL '.join(looks)}) AS found", external_id=external_id
    )[0][0]
    return task_id


def was_stored_since(external_id: str, moment: float) -> bool:
    """Whether a task with this external id has been created since a moment of `time.monotonic`.

    It is for a caller whose connection broke. The server may still be committing that INSERT, as while it
    waits for a synchronous replica. If we looked now, we would find nothing, and the caller would store the
    task a second time. So we first wait for the writes that began since that moment.
    """
    sql = db.dialect()
    since = db.now() - timedelta(seconds=time.monotonic() - moment)
    for table in TASKS, FUTURE:
        db.wait_until_gone(sql.other_active_writers_since, conf.LOCK_TIMEOUT.value, table=table, since=since)
    looks = " UNION ALL ".join(
        f"SELECT create_time FROM {table} WHERE external_id = %(id)s" for table in (TASKS, FUTURE, RUNS)
    )
    age = f"{sql.seconds(sql.now)} - {sql.seconds('max(create_time)')}"
    [(seconds_old,)] = db.query(f"SELECT {age} FROM ({looks}) AS found", id=external_id)
    return seconds_old is not None and seconds_old <= time.monotonic() - moment


def live_task(task_id: int) -> WorkerTask | FutureTask | None:
    """Return the task's row, from whichever table has it, or None if the task is over."""
    # It may become due between the two looks, and be found by neither. `still_live` reads both at once.
    while True:
        row = WorkerTask.objects.filter(id=task_id).first() or FutureTask.objects.filter(id=task_id).first()
        if row or not still_live({task_id}):
            return row


def cancel(task_ids: Collection[int]) -> int:
    """Cancel tasks, and return how many were still live.

    One that waits ends here and now. One that runs is interrupted by its worker within a moment, and
    may yet succeed first. Neither gets another attempt.
    """
    return len(cancel_live(task_ids))


def cancel_live(task_ids: Collection[int]) -> set[int]:
    """Like `cancel`. Return the tasks that were still live."""
    ids, live = sorted(set(task_ids)), set()
    for start in range(0, len(ids), CANCEL_CHUNK):
        remaining = set(ids[start : start + CANCEL_CHUNK])
        if _is_in_callers_transaction():
            requested = _request_where_running(remaining)
            live |= requested
            remaining -= requested
        while remaining:
            found = _cancel_where_found(remaining)
            live |= found
            # We look in the future table first. If a running task is settled for a retry just after that, it
            # moves there, and we miss it in the worker table too. So we go on until none is live.
            remaining = still_live(remaining - found)
    return live


def owned_ids(kind: str, *owner_ids: int) -> list[int]:
    """Return the ids of owners' live tasks, from both tables at one moment."""
    owned = {"owner_kind": kind, "owner_id__in": db.id_list(owner_ids)}
    due, later = WorkerTask.objects.filter(**owned), FutureTask.objects.filter(**owned)
    ids = due.values_list("id", flat=True).union(later.values_list("id", flat=True), all=True)
    return sorted(chunked.read_in_one_snapshot(ids))


def _is_in_callers_transaction() -> bool:
    """On SQLite it makes no difference, since the caller has the one write lock anyway."""
    return db.in_transaction() and connection.vendor == "postgresql"


def _request_where_running(ids: set[int]) -> set[int]:
    """Marking a running task would lock its row, and its worker would wait for the caller's commit."""
    running = WorkerTask.objects.filter(id__in=db.id_list([*ids]), worker__isnull=False)
    return _request_cancel([*running.values_list("id", flat=True)])


def _request_cancel(running: list[int]) -> set[int]:
    if running:
        CancelRequest.objects.bulk_create([CancelRequest(task_id=task_id) for task_id in running])
        transaction.on_commit(_grant_requests, robust=True)
    return {*running}


# In case the caller dies right after its commit.
@duties.every(REQUEST_SECONDS, if_any=[CancelRequest.objects.all()])
def _grant_requests() -> None:
    if requests := dict(CancelRequest.objects.values_list("id", "task_id")):
        cancel([*requests.values()])
        CancelRequest.objects.filter(id__in=db.id_list([*requests])).delete()


def _cancel_where_found(ids: set[int]) -> set[int]:
    """Cancel some or all of the tasks, and return those."""
    would_keep_locks = _is_in_callers_transaction()
    with db.transaction():
        later = FutureTask.objects.filter(id__in=db.id_list([*ids])).order_by("id").select_for_update()
        if later_ids := list(later.values_list("id", flat=True)):
            future.move_in(later_ids)
        due = WorkerTask.objects.filter(id__in=db.id_list([*ids])).order_by("id").select_for_update()
        rows = list(due.values_list("id", "worker"))
        attended = [task_id for task_id, worker in rows if worker is not None]
        if not (attended and would_keep_locks):
            if attended:
                WorkerTask.objects.filter(id__in=db.id_list(attended)).update(cancelled=True)
            # No worker will ever answer for a task that is free or locked by hand.
            _end_as_cancelled([task_id for task_id, worker in rows if worker is None])
            return {task_id for task_id, _ in rows}
        # A worker has claimed these since we looked for running tasks, and now we hold their rows. It would
        # wait for the caller's commit to settle them, with all else in its claim. A rollback to the
        # savepoint gives the locks up again.
        transaction.set_rollback(True)
    return _request_cancel(attended)


def _end_as_cancelled(ids: list[int]) -> None:
    if ids:
        token = task_locks.new_token()
        taken = WorkerTask.objects.filter(id__in=db.id_list(ids))
        fair = taken.filter(virtual_time__gt=0).values_list("fair_key", "limit_key", "virtual_time")
        if turns := [(unused_turns.Line(key or 0, limit), time) for key, limit, time in fair]:
            waking.after_commit(partial(unused_turns.pass_on, turns))
        taken.update(cancelled=True, lock_token=token, parked=False)
        settle([outcomes.cancelled(task) for task in task_locks.read_claimed(ids, token)])


def still_live(ids: set[int]) -> set[int]:
    if not ids:
        return ids
    looks = [f"SELECT id FROM {table} WHERE id {db.among(ids)}" for table in (TASKS, FUTURE)]
    return {row[0] for row in db.query(" UNION ".join(looks))}


def hasten(task_ids: Collection[int]) -> set[int]:
    """Make tasks for later due now, and return those that were still for later."""
    with db.transaction():
        later = FutureTask.objects.filter(id__in=db.id_list([*task_ids]))
        queues = dict(later.order_by("id").select_for_update().values_list("id", "queue"))
        if queues:
            FutureTask.objects.filter(id__in=db.id_list([*queues])).update(execution_time=Now())
            future.move_in([*queues])
        for queue in {*queues.values()}:
            wakeups.ring(queue)
    return {*queues}


def retry(run_id: int, edited: NewTask | None = None) -> int:
    """Enqueue a failed or cancelled task again from its last run, once, and return the new task's id.

    An `edited` call takes the place of the old one, with that one's owner, headers and external id.
    """
    answer = _retry_together([run_id], False, edited)[run_id]
    if isinstance(answer, BelfryError):
        raise answer
    return answer


def retry_many(run_ids: Collection[int], *, for_owner: bool = False) -> dict[int, int | BelfryError]:
    """Like `retry`. Return, for each run, the id of its new task or the reason why it has none.

    Only `for_owner` can a task be retried that does not stand alone.
    """
    ids = sorted(set(run_ids))
    answers: dict[int, int | BelfryError] = {}
    for start in range(0, len(ids), RETRY_CHUNK):
        answers |= _retry_together(ids[start : start + RETRY_CHUNK], for_owner)
    return answers


def _retry_together(
    ids: list[int], for_owner: bool, edited: NewTask | None = None
) -> dict[int, int | BelfryError]:
    features.load()
    answers: dict[int, int | BelfryError] = {}
    tasks = {}
    with db.transaction():
        runs = (
            TaskRun.objects.filter(id__in=db.id_list(ids))
            .order_by("id")
            .defer("result", "traceback", "output", "log")
        )
        found = {run.pk: run for run in runs.select_for_update()}
        for run_id in ids:
            try:
                tasks[run_id] = _task_to_repeat(run_id, found.get(run_id), for_owner)
                if edited:
                    tasks[run_id] = _in_place_of(tasks[run_id], edited)
            except BelfryError as refusal:
                answers[run_id] = refusal
        if not edited:
            for run, later in uniqueness.later_calls({found[n]: task for n, task in tasks.items()}).items():
                answers[run.pk] = WrongState(
                    f"Task {later} is a later call with the same `unique` key, and is not over. "
                    "A retry would put the old arguments in the place of its own."
                )
                del tasks[run.pk]
        for prepare in hooks.before_retry:
            for run, answer in prepare({found[run_id]: task for run_id, task in tasks.items()}).items():
                if isinstance(answer, BelfryError):
                    answers[run.pk] = answer
                    del tasks[run.pk]
                else:
                    tasks[run.pk] = answer
        # They may have ended in another order than they were called in, which `unique` and `ordered` go by.
        in_order = sorted(tasks, key=lambda run_id: found[run_id].task_id)
        free = {n: tasks[n] for n in in_order if not tasks[n].options.maximum_parallel_instances}
        _take_back([found[run_id] for run_id in free])
        made = dict(zip(free, enqueue_all([*free.values()]), strict=True))
        # Each of the rest must be admitted. In one order, so that two callers cannot deadlock.
        for run_id in sorted(tasks.keys() - free, key=lambda n: (tasks[n].type, tasks[n].name or "", n)):
            try:
                with transaction.atomic():
                    _take_back([found[run_id]])
                    made[run_id] = enqueue(tasks[run_id])
            except BelfryError as refusal:
                answers[run_id] = refusal
        bulk.update_rows(TaskRun, [{"id": run_id, "retried_as": task_id} for run_id, task_id in made.items()])
        if not edited:  # Checkpoints suit only the arguments that they were made for. `unique` changes those.
            checkpoints.carry_over({run: task for run, task in made.items() if not tasks[run].options.unique})
        history.trim(made)
    return answers | made


def _in_place_of(old: NewTask, edited: NewTask) -> NewTask:
    return with_keys(
        msgspec.structs.replace(edited, owner=old.owner, headers=old.headers, external_id=old.external_id)
    )


def _take_back(runs: list[TaskRun]) -> None:
    for kind, membership in memberships.by_owner_kind.items():
        membership.take_back([run for run in runs if run.owner_kind == kind])


def _task_to_repeat(run_id: int, run: TaskRun | None, for_owner: bool) -> NewTask:
    if run is None:
        raise WrongState(f"There is no run {run_id}.")
    if run.status in UNREPEATABLE or not run.final:
        raise WrongState(f"Run {run_id} is not the last run of a task that failed or was cancelled.")
    if run.owner_step is not None and not for_owner:
        raise WrongState(
            f"Run {run_id} is part of a {run.owner_kind}. Resume that instead, or start another."
        )
    if run.retried_as:
        raise WrongState(f"Run {run_id} has been retried already, as task {run.retried_as}.")
    options = msgspec.convert(run.options, TaskOptions)
    data, headers = as_json(run.data), run.headers or {}
    is_member = run.owner_kind in memberships.by_owner_kind
    owner = Owner(run.owner_kind or "", run.owner_id or 0, run.owner_step) if is_member else None
    return with_keys(NewTask(run.type, data, options, run.name, None, owner, headers, run.external_id))
