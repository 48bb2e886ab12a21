"""Which finished records nothing needs any more, however young they are."""

from datetime import timedelta

from django.db.models import CharField, Exists, Model, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Cast, Coalesce

from tasks_app.celery.results.reports import TELL_CELERY
from tasks_app.engine.database import db
from tasks_app.models import (
    AbsorbedCall,
    CanvasPart,
    Chord,
    FutureTask,
    JobRun,
    Notification,
    OpenSlot,
    PendingEnding,
    RunStatus,
    SharedSignatures,
    StatisticsCursor,
    TaskBatch,
    TaskCanvas,
    TaskRun,
    WorkerTask,
    WorkflowRun,
)
from tasks_app.models.canvases import CANVAS
from tasks_app.models.jobs import JOB
from tasks_app.models.tasks import BATCH, ENCRYPTED, READY, RUNNING
from tasks_app.models.workflows import WORKFLOW

LIVE_TABLES = WorkerTask, FutureTask

# A batch may yet retry its failures, or be asked for the results of a map.
READ_BY_BATCH = Q(owner_kind=BATCH) & (~Q(status=RunStatus.SUCCEEDED) | Q(owner_step__isnull=False))


def is_live(column: str) -> Q:
    """For a row that has the id of a task in this column."""
    return Q(*(Exists(table.objects.filter(pk=OuterRef(column))) for table in LIVE_TABLES), _connector=Q.OR)


def has_keep(*conditions: Q) -> Q:
    """For the attempts of a task that has `keep_until`. Only the last one bears it, and they go together."""
    own = Q(*conditions, keep_until__isnull=False)
    return own | Q(Exists(TaskRun.objects.filter(own, task_id=OuterRef("task_id"))), final=False)


def read_by_canvas(kept_failures: QuerySet[TaskRun]) -> Q:
    """A canvas that is under way, or that one of these failures may repair, must know how its parts ended."""
    part = CanvasPart.objects.filter(external_id=OuterRef("external_id"))
    needed = Q()
    for tasks in kept_failures, WorkerTask.objects.all(), FutureTask.objects.all():
        needed |= Q(owner_kind=CANVAS, owner_id__in=tasks.filter(owner_kind=CANVAS).values("owner_id"))
        # Within a batch, the batch owns the parts, so it is the batch that must have nothing left to do.
        batches = tasks.filter(owner_kind=BATCH).values("owner_id")
        needed |= Q(Exists(part), owner_kind=BATCH, owner_id__in=batches)
    return needed


def free_tasks(kept_failures: QuerySet[TaskRun]) -> QuerySet[TaskRun]:
    """Among the last attempts of tasks, those that may go. The answer is good for one use."""
    part = CanvasPart.objects.filter(external_id=OuterRef("external_id"))
    awaited_by_chord = Exists(part.filter(Exists(Chord.objects.filter(pk=OuterRef("chord")))))
    owner = Q(pk=OuterRef("owner_id"))
    map_goes_on = Exists(_may_go_on(WorkflowRun).filter(pk=OuterRef("workflow_run_id")))
    batch_goes_on = Exists(TaskBatch.objects.filter(owner, Q(finished_at=None) | map_goes_on))
    needed = (
        is_live("task_id")
        | _has_news()
        | Q(Exists(_may_go_on(JobRun).filter(owner)), owner_kind=JOB)
        | Q(Exists(_may_go_on(WorkflowRun).filter(owner)), owner_kind=WORKFLOW)
        | (READ_BY_BATCH & batch_goes_on)
        | (Q(external_id__isnull=False) & (read_by_canvas(kept_failures) | awaited_by_chord))
    )
    return TaskRun.objects.exclude(needed)


def free_job_runs() -> QuerySet[JobRun]:
    """A job that waits for several others takes its parameters from their runs when the last has ended."""
    # SQLite compares times as text, and writes its own with fewer digits, so the slot is found by a range.
    slot, margin = Coalesce(OuterRef("slot"), OuterRef("triggered_at")), timedelta(seconds=1)
    awaited = Exists(OpenSlot.objects.filter(slot__gt=slot - margin, slot__lt=slot + margin))
    return JobRun.objects.filter(_is_settled(JobRun, JOB), Q(given_params__isnull=True) | ~awaited)


def free_workflow_runs() -> QuerySet[WorkflowRun]:
    maps = TaskBatch.objects.filter(workflow_run_id=OuterRef("pk"), finished_at=None)
    return WorkflowRun.objects.filter(
        _is_settled(WorkflowRun, WORKFLOW), ~Exists(maps), ~is_live("caller_id")
    )


def canvases_without_tasks(*tables: type[WorkerTask | FutureTask | TaskRun]) -> QuerySet[TaskCanvas]:
    canvases = TaskCanvas.objects.all()
    for table in tables:
        # A caller may give one id to a part of each new canvas, which must not keep the old ones for ever.
        of_another = Q(owner_kind=CANVAS) & ~Q(owner_id=OuterRef("canvas"))
        has_task = Exists(table.objects.filter(~of_another, external_id=OuterRef("external_id")))
        canvases = canvases.filter(~Exists(CanvasPart.objects.filter(has_task, canvas=OuterRef("pk"))))
    return canvases


def free_canvases(*tables: type[WorkerTask | FutureTask | TaskRun]) -> QuerySet[TaskCanvas]:
    """Those with no task in these tables, no chord that waits, and no group that is still being sent."""
    chords = CanvasPart.objects.filter(Exists(Chord.objects.filter(pk=OuterRef("external_id"))))
    reserved = SharedSignatures.objects.filter(is_reserved=True)
    waits = [Exists(rows.filter(canvas=OuterRef("pk"))) for rows in (chords, reserved)]
    return canvases_without_tasks(*tables).exclude(waits[0] | waits[1])


def _may_go_on(model: type[JobRun | WorkflowRun]) -> QuerySet[JobRun] | QuerySet[WorkflowRun]:
    """The runs that are unfinished, or can be resumed."""
    success = JobRun.Status.SUCCEEDED if model is JobRun else WorkflowRun.Status.DONE
    return model.objects.filter(emptied_at=None).exclude(status=success)


def _is_settled(model: type[Model], kind: str) -> Q:
    """A cancelled run is finished while its step is still being stopped, and may then have to undo it."""
    owned = Q(owner_kind=kind, owner_id=OuterRef("pk"))
    return Q(
        *(~Exists(table.objects.filter(owned)) for table in LIVE_TABLES),
        ~Exists(TaskRun.objects.filter(owned, _has_news())),
        ~_awaits_mail(model),
        finished_at__isnull=False,
    )


def _has_news() -> Q:
    """For attempts that somebody has yet to hear of, who will then read them."""
    counted = Coalesce(Subquery(StatisticsCursor.objects.values("last_run_id")[:1]), 0)
    return (
        Q(pk__gt=counted)
        | Exists(PendingEnding.objects.filter(task_id=OuterRef("task_id")))
        # A call that `unique` has absorbed takes its outcome from this run. Without it, the call would run.
        | Exists(AbsorbedCall.objects.filter(leader_id=OuterRef("task_id")))
        | _is_untold_to_celery()
        | _awaits_mail(TaskRun)
    )


def _awaits_mail(model: type[Model]) -> Q:
    unsent = Notification.objects.unsent().filter(run_model=model._meta.model_name)
    return Q(Exists(unsent.filter(run_id=Cast(OuterRef("pk"), CharField()))))


def _is_untold_to_celery() -> Q:
    """The tasks that tell Celery name their runs. One that is encrypted may name any older encrypted run."""
    # In one statement, or a task that moves between the tables would be missed. Each part has an index.
    ready, running, later = (
        rows.filter(type=TELL_CELERY).values_list("data", "create_time")
        for rows in (WorkerTask.objects.filter(READY), WorkerTask.objects.filter(RUNNING), FutureTask.objects)
    )
    tasks = [*ready.union(running, later, all=True)]
    named = Q(pk__in=db.id_list([run_id for data, _ in tasks for run_id in data.get("run_ids", ())]))
    newest_unread = max((created for data, created in tasks if "run_ids" not in data), default=None)
    # SQLite's times have three decimals or six, and are compared as text.
    return (
        named | Q(ENCRYPTED, finished_at__lt=newest_unread + timedelta(seconds=1)) if newest_unread else named
    )
