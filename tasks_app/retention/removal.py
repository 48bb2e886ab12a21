"""Removing single records with all that belongs to them, for `keep` and for an erasure.

A task's record is deleted. The run of a job or a workflow is only emptied: its row says that its slot or its
key has been run, and stays until the usual purge.

Each function takes the ids of candidates, and returns those that nothing needed and nobody held.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from django.db import Error
from django.db.models import Case, CharField, Exists, F, Model, OuterRef, Q, QuerySet, TextField, Value, When
from django.db.models.functions import Cast, Concat, Now

from tasks_app.celery import backend
from tasks_app.engine.database import chunked, db
from tasks_app.engine.database.dialects import RUNS
from tasks_app.models import (
    CanvasPart,
    CeleryResult,
    Job,
    JobRun,
    Notification,
    RecordedStep,
    RecurrentTask,
    RunStatus,
    SharedSignatures,
    TaskBatch,
    TaskCanvas,
    TaskRun,
    WorkflowEvent,
    WorkflowRun,
)
from tasks_app.models.jobs import JOB
from tasks_app.models.periodic import ENTRY, PERIODIC
from tasks_app.models.tasks import BATCH, Checkpoint
from tasks_app.models.workflows import WORKFLOW
from tasks_app.retention import needs

K = TypeVar("K")

CHUNK_ROWS = 5000

# That a run was given parameters stays on record, so that nobody repeats it with the defaults.
_NO_VALUES = Case(When(given_params__isnull=False, then=Value("{}")), output_field=TextField())
EMPTY_RUN: dict[type[Model], dict[str, Any]] = {
    JobRun: {"error": "", "params": None, "given_params": _NO_VALUES},
    WorkflowRun: {"message": {"meta": {}, "data": {}}, "undo": None, "locked_by": "", "given_key": None},
}


def in_parts(act: Callable[[Sequence[K]], list[K]], ids: Sequence[K]) -> list[K]:
    """Act on the ids in short transactions, which are halved where a `statement_timeout` asks for it."""
    done, size = list[K](), CHUNK_ROWS
    while ids:
        part = ids[:size]
        try:
            with db.transaction(on_indexes=True):
                found = act(part)
        except Error as error:
            size = chunked.smaller_size(len(part), error)
            continue
        done, ids = done + found, ids[size:]
    return done


def among(rows: Callable[[], QuerySet[Any]], ids: Sequence[int]) -> list[int]:
    """Return those of the ids that the rows have."""
    return in_parts(lambda part: [*_with_ids(rows(), part).values_list("pk", flat=True)], ids)


def delete_tasks(ids: Sequence[int], kept_failures: QuerySet[TaskRun]) -> list[int]:
    """The ids are those of last attempts."""

    def free(part: Sequence[int]) -> QuerySet[TaskRun]:
        return _with_ids(needs.free_tasks(kept_failures), part).select_for_update(skip_locked=True)

    return _delete_tasks(ids, free)


def empty_job_runs(ids: Sequence[int], steps: Q) -> list[int]:
    """Of their steps, only those that meet the condition go."""

    def empty(part: Sequence[int]) -> list[int]:
        # The join locks the job too. Whoever resumes a run holds that, and then reads whether it is empty.
        free = _with_ids(needs.free_job_runs(), part).select_related("job").only("job__id")
        locked = [run.pk for run in free.select_for_update(skip_locked=True, no_key=True)]
        runs = _with_ids(needs.free_job_runs(), locked)
        is_last = Exists(runs.filter(job=OuterRef("pk"), error=OuterRef("last_error")))
        Job.with_deleted.filter(is_last, pk__in=runs.values("job")).exclude(last_error="").update(
            last_error=""
        )
        return _empty(runs)

    emptied = in_parts(empty, ids)
    _delete_steps(TaskRun.objects.filter(steps, owner_kind=JOB, owner_id__in=db.id_list(emptied)))
    return in_parts(partial(_conclude, JobRun), emptied)


def empty_workflow_runs(ids: Sequence[int], steps: Q) -> list[int]:
    """Like `empty_job_runs`. The calls of their maps count as steps."""

    def empty(part: Sequence[int]) -> list[int]:
        free = _with_ids(needs.free_workflow_runs(), part).select_for_update(skip_locked=True, no_key=True)
        locked = [*free.values_list("pk", flat=True)]
        return _empty(_with_ids(needs.free_workflow_runs(), locked))

    listed = db.id_list(emptied := in_parts(empty, ids))
    maps = TaskBatch.objects.filter(workflow_run_id__in=listed).values("pk")
    _delete_steps(TaskRun.objects.filter(steps, owner_kind=WORKFLOW, owner_id__in=listed))
    _delete_steps(TaskRun.objects.filter(steps, owner_kind=BATCH, owner_id__in=maps))
    for model in RecordedStep, WorkflowEvent:
        chunked.delete(model.objects.filter(run__in=listed))
    return in_parts(partial(_conclude, WorkflowRun), emptied)


def delete_canvases(canvases: QuerySet[TaskCanvas], ids: Sequence[int]) -> list[int]:
    """The row goes last, so that the usual purge finds what an interruption leaves."""
    found = among(canvases.all, ids)
    for part in chunks(iter(found)):
        for model in SharedSignatures, CanvasPart:
            chunked.delete(model.objects.filter(canvas__in=db.id_list(part)))
        chunked.delete(_with_ids(TaskCanvas.objects.all(), part))
    return found


def chunks(ids: Iterator[int]) -> Iterator[list[int]]:
    while part := [*islice(ids, CHUNK_ROWS)]:
        yield part


def _with_ids(rows: QuerySet[Any], ids: Sequence[int]) -> QuerySet[Any]:
    return rows.filter(pk__in=db.id_list(ids))


def _empty(runs: QuerySet[Any]) -> list[int]:
    """From here on they cannot be resumed, so their steps may go in any number of transactions.

    The rule has been applied again, to see what was committed just before the locks were taken. `keep_until`
    stays set until the steps are gone, so that workers finish what was interrupted.
    """
    ids = [*runs.values_list("pk", flat=True)]
    _with_ids(QuerySet(runs.model), ids).update(**EMPTY_RUN[runs.model], emptied_at=Now(), keep_until=Now())
    return ids


def _conclude(model: type[JobRun | WorkflowRun], ids: Sequence[int]) -> list[int]:
    runs = _with_ids(model.objects.all(), ids)
    _delete_notifications(runs)
    runs.update(keep_until=None)
    return [*ids]


def _delete_steps(steps: QuerySet[TaskRun]) -> None:
    # With a plain `id`, the planner might search the whole history by its primary key.
    ids = chunked.read_in_one_snapshot(steps.annotate(own_id=F("id") + 0).values_list("own_id", flat=True))
    _delete_tasks(ids, partial(_with_ids, TaskRun.objects.all()))


def _delete_tasks(ids: Sequence[int], choose: Callable[[Sequence[int]], QuerySet[TaskRun]]) -> list[int]:
    canvas_ids: set[int] = set()

    def delete(part: Sequence[int]) -> list[int]:
        if not (found := [*choose(part).values_list("pk", "task_id", "external_id", "owner_kind")]):
            return []
        run_ids, task_ids, external_ids, owner_kinds = zip(*found, strict=True)
        runs = _with_ids(TaskRun.objects.all(), run_ids)
        _delete_notifications(runs)
        if any(external_ids):
            _delete_states(runs)
            parts = CanvasPart.objects.filter(external_id__in=runs.values("external_id"))
            canvas_ids.update(parts.values_list("canvas", flat=True))
        if not {PERIODIC, ENTRY}.isdisjoint(owner_kinds):
            _note_outcomes_of_slots(runs)
        of_tasks = f"WHERE task_id {db.among(task_ids)}"
        db.script([f"DELETE FROM {table} {of_tasks}" for table in (Checkpoint._meta.db_table, RUNS)])
        return [*run_ids]

    deleted = in_parts(delete, ids)
    if canvas_ids:
        delete_canvases(needs.free_canvases(*needs.LIVE_TABLES, TaskRun), [*canvas_ids])
    return deleted


def _delete_notifications(runs: QuerySet[Any]) -> None:
    about = Notification.objects.filter(run_model=runs.model._meta.model_name)
    about.filter(run_id__in=runs.values(as_text=Cast("pk", CharField()))).only("pk").delete()


def _delete_states(runs: QuerySet[TaskRun]) -> None:
    """The last state that a call reported while it ran would otherwise stand for its result."""
    for table in needs.LIVE_TABLES:
        runs = runs.exclude(Exists(table.objects.filter(external_id=OuterRef("external_id"))))
    keys = runs.values(key=Concat(Value(backend.TASK), "external_id", output_field=CharField()))
    CeleryResult.objects.filter(pk__in=keys).only("pk").delete()


def _note_outcomes_of_slots(runs: QuerySet[TaskRun]) -> None:
    """The list of schedules reads how the last slot ended from its run, or else from the bookmark."""
    for status, some in enumerate((runs.exclude, runs.filter)):
        tasks = some(status=RunStatus.SUCCEEDED).values("task_id")
        bookmarks = RecurrentTask.objects.filter(last_worker_task_id__in=tasks)
        free = bookmarks.select_for_update(skip_locked=True).values("pk")
        RecurrentTask.objects.filter(pk__in=free).update(last_worker_status=status)
