"""How a step of a job or a workflow waits for a batch: a second task of that step ends as the batch does.

The run follows that task like any other, so failing, reporting and cancelling need nothing new. It holds no
worker: it sleeps as a future task, which the end of the batch wakes. It also looks now and then.
"""

from datetime import timedelta
from typing import Any, NoReturn

from django.db import Error

from tasks_app.api.context import current_task
from tasks_app.api.tasks import task
from tasks_app.batches import members
from tasks_app.batches.batch import Batch
from tasks_app.batches.members import WAITER, Status
from tasks_app.core import codec, encryption
from tasks_app.core.options import TaskOptions
from tasks_app.engine.database import db, db_errors
from tasks_app.engine.settling import owners
from tasks_app.engine.tasks import outcomes
from tasks_app.engine.tasks.new_tasks import NewTask, Owner
from tasks_app.engine.tasks.outcomes import NextAttempt, Outcome
from tasks_app.exceptions import TaskFailed
from tasks_app.models import RunStatus, TaskBatch
from tasks_app.models.tasks import ENCRYPTED

SHORTEST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 60
FIRST_PAUSE_SECONDS = 5  # For a new batch. Most end sooner, and then their waiter runs only once.


def waiter(
    batch_id: int,
    owner: Owner,
    queue: str,
    *,
    retry: bool = False,
    any_ending: bool = False,
    is_new: bool = False,
) -> NewTask:
    """With `retry`, as for a run that is resumed, it first repeats the members that did not succeed.

    With `any_ending` it succeeds however the batch has ended, and leaves the judging to its run.

    If the batch `is_new` in this very transaction, the waiter sleeps from the start. Were it to look first, a
    quick batch could end while it does, find nothing to wake, and cost the run a whole pause.
    """
    data = codec.encode(
        {"batch_id": batch_id, "retry": retry, **({"any_ending": True} if any_ending else {})}
    )
    pause = FIRST_PAUSE_SECONDS if is_new else None
    return NewTask(WAITER, data, TaskOptions(queue=queue), members.key(batch_id), pause, owner)


def look_again(seconds: float, data: codec.Object | None = None) -> NoReturn:
    """Put the current task off, at no cost and with no record."""
    later = NextAttempt(seconds, writes_run=False, data=codec.encode(data) if data else None)
    raise outcomes.Ended(Outcome(current_task(), RunStatus.POSTPONED, next_attempt=later))


def look_again_by_age(age: timedelta) -> NoReturn:
    """Put off a task that expects to be woken, for longer the longer it has waited.

    It must still look by itself. It may read that its batch or run is under way just before that ends. The
    ending then finds no sleeping task to wake, since this one is still running.
    """
    look_again(min(max(age.total_seconds() / 10, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS))


def results_of(batch: TaskBatch) -> list[object]:
    numbered = batch.member_runs.filter(owner_step__isnull=False).order_by("owner_step")
    results = [
        encryption.decrypt_value(result) if is_encrypted else result
        for result, is_encrypted in numbered.annotate(hidden=ENCRYPTED).values_list("result", "hidden")
    ]
    # A map from before 0.3.0 does not name its run, so an erasure cannot tell that the run still needs it.
    if batch.workflow_run_id is None and len(results) < members.counts([batch.pk])[batch.pk].members:
        raise TaskFailed(f"{batch} has succeeded, but some of its results are no longer kept.")
    if reason := next(filter(None, map(codec.why_not_stored, results)), None):
        raise TaskFailed(f"{batch} has succeeded, but one of its results was not stored. {reason}")
    return results


@task(type=WAITER)
def _wait(batch_id: int, retry: bool = False, any_ending: bool = False) -> Any:
    """Return the results of a map or, for `any_ending`, the batch's id."""
    try:
        return _look(Batch.get(batch_id), retry, any_ending)
    except Error as error:
        if not db_errors.is_transient(error):
            raise
        look_again(SHORTEST_PAUSE_SECONDS)


def _look(batch: Batch, retry: bool, any_ending: bool) -> list[object] | int | None:
    row = batch.row
    if not row.finished_at:
        look_again_by_age(db.now() - row.created_at)
    if row.status != Status.SUCCEEDED and retry and batch.retry_failed(cancelled=True):
        look_again(SHORTEST_PAUSE_SECONDS, codec.decode(current_task().clear_data) | {"retry": False})
    if any_ending:
        return row.pk
    if row.status == Status.SUCCEEDED:
        return results_of(row) if row.is_map else None
    counts, unsuccessful = batch.counts, row.member_runs.exclude(status=RunStatus.SUCCEEDED)
    first = unsuccessful.order_by("id").values_list("type", "error").first()
    example = f" The first was {first[0]}: {first[1]}" if first else ""
    raise TaskFailed(
        f"{row} has {counts.members:,} members: {counts.trouble or 'it was cancelled'}.{example}"
    )


@owners.observer("batches")
def _cancel_with_their_steps(endings: list[Outcome]) -> list[Outcome]:
    cancelled = [each for each in endings if each.task.type == WAITER and each.status is RunStatus.CANCELLED]
    held = []
    for ending in cancelled:
        row = TaskBatch.objects.filter(pk=codec.decode(ending.task.clear_data).get("batch_id"))
        if free := row.select_for_update(skip_locked=True, no_key=True).first():
            members.cancel(free.pk)
        elif row.exists():
            held.append(ending)
    return held
