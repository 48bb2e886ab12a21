"""What has expired. Nothing that is live or current ever has, whatever its age."""

from datetime import datetime, timedelta
from typing import Annotated

import msgspec
from dateutil.relativedelta import relativedelta
from django.apps import apps
from django.db.models import Exists, F, OuterRef, Q
from django.db.models.functions import Coalesce
from django.utils import timezone

from tasks_app import conf
from tasks_app.celery import chords
from tasks_app.models import FutureTask, JobRun, JobVersion, LoggedAction, RunStatus, TaskRun, WorkerTask
from tasks_app.models.batches import TaskBatch
from tasks_app.models.canvases import CANVAS, CanvasPart, TaskCanvas
from tasks_app.models.celery import Chord, ChordPart
from tasks_app.models.jobs import JOB
from tasks_app.models.notifications import UNSENT, AlertCounter, Notification
from tasks_app.models.runs import UNSUCCESSFUL_BY_TASK
from tasks_app.models.tasks import BATCH, HAS_EXTERNAL_ID
from tasks_app.models.tokens import IdempotencyKey
from tasks_app.models.workflows import WORKFLOW, WorkflowRun
from tasks_app.retention.sweep import Expired

Months = Annotated[int, msgspec.Meta(ge=1, le=1200)]
Days = Annotated[int, msgspec.Meta(ge=1, le=36500)]

KEEP_LOGS = conf.Setting("CN_KEEPLOGS", Months, 12)
KEEP_VERSIONS = conf.Setting("CN_VERSIONAGE", Months, 12)
KEEP_MESSAGES = conf.Setting("KEEP_INBOX_MESSAGES", Months, 12)
KEEP_SUCCESSES = conf.Setting("SCHEDULER_KEEP_SUCCESSFUL_DAYS", Days, 7)


def expired_logs(now: datetime) -> list[Expired]:
    cutoff = _months_before(now, KEEP_LOGS)
    success_cutoff = max(cutoff, now - timedelta(days=KEEP_SUCCESSES.value))
    return [
        _job_runs(cutoff),
        Expired(
            "workflow runs", WorkflowRun.objects.filter(finished_at__lt=cutoff), WORKFLOW, may_revive=True
        ),
        _task_runs(cutoff, success_cutoff),
        Expired("batches", TaskBatch.objects.filter(finished_at__lt=cutoff), BATCH, may_revive=True),
        _chords(cutoff),
        _canvases(success_cutoff),
        Expired("idempotency keys", IdempotencyKey.objects.filter(created_at__lt=success_cutoff)),
        Expired("logged actions", LoggedAction.objects.filter(time__lt=cutoff)),
        *([_admin_history(cutoff)] if apps.is_installed("django.contrib.admin") else []),
    ]


def expired_versions(now: datetime) -> list[Expired]:
    """A version ages from when it was replaced. A job keeps its newest, even when it has been deleted."""
    in_use = JobRun.objects.unfinished().filter(job=OuterRef("job"), version=OuterRef("version"))
    # The join also locks the job, so that no run is resumed in a version that is being deleted.
    replaced = JobVersion.objects.filter(version__lt=F("job__version"))
    old = replaced.filter(~Exists(in_use), valid_to__lt=_months_before(now, KEEP_VERSIONS))
    return [Expired("job versions", old, may_revive=True)]


def expired_messages(now: datetime) -> list[Expired]:
    cutoff = _months_before(now, KEEP_MESSAGES)
    return [
        Expired("notifications", Notification.objects.filter(~UNSENT, created_at__lt=cutoff)),
        Expired("alert counters", AlertCounter.objects.filter(hour_ends_at__lt=cutoff)),
    ]


def _job_runs(cutoff: datetime) -> Expired:
    finished = JobRun.objects.filter(finished_at__isnull=False, triggered_at__lt=cutoff)
    old = finished.alias(began=Coalesce("started_at", "triggered_at")).filter(began__lt=cutoff)
    # A stretch of skipped slots grows for as long as its cause lasts.
    over = old.exclude(status=JobRun.Status.SKIPPED, finished_at__gte=cutoff)
    return Expired("job runs", over, JOB, may_revive=True)


def _task_runs(cutoff: datetime, success_cutoff: datetime) -> Expired:
    """The attempts of tasks that are over. Steps stay for as long as the run that they belong to."""
    old = TaskRun.objects.filter(
        Q(status=RunStatus.SUCCEEDED) | Q(finished_at__lt=cutoff),
        ~Exists(WorkerTask.objects.filter(pk=OuterRef("task_id"))),
        ~Exists(FutureTask.objects.filter(pk=OuterRef("task_id"))),
        finished_at__lt=success_cutoff,
    )
    # A batch may yet retry its failures, or be asked for the results of a map.
    needed = Q(owner_kind=BATCH) & (~Q(status=RunStatus.SUCCEEDED) | Q(owner_step__isnull=False))
    # A canvas that is under way or may be repaired must know which of its parts have succeeded.
    failures = TaskRun.objects.filter(UNSUCCESSFUL_BY_TASK, final=True, retried_as=None)
    is_part = Exists(CanvasPart.objects.filter(external_id=OuterRef("external_id")))
    for tasks in failures.filter(finished_at__gte=cutoff), WorkerTask.objects.all(), FutureTask.objects.all():
        needed |= Q(owner_kind=CANVAS, owner_id__in=tasks.filter(owner_kind=CANVAS).values("owner_id"))
        # Within a batch, the batch owns the parts, so it is the batch that must have nothing left to do.
        batches = tasks.filter(owner_kind=BATCH).values("owner_id")
        needed |= Q(is_part, owner_kind=BATCH, owner_id__in=batches)
    return Expired("task runs", old.exclude(owner_kind__in=(JOB, WORKFLOW)).exclude(needed))


def _canvases(success_cutoff: datetime) -> Expired:
    """A canvas goes with the last record of its tasks."""
    old = TaskCanvas.objects.filter(created_at__lt=success_cutoff)
    for model in WorkerTask, FutureTask, TaskRun:
        # A caller may give one id to a part of each new canvas, which must not keep the old ones for ever.
        of_another = Q(owner_kind=CANVAS) & ~Q(owner_id=OuterRef("canvas"))
        has_task = Exists(model.objects.filter(~of_another, external_id=OuterRef("external_id")))
        old = old.filter(~Exists(CanvasPart.objects.filter(has_task, canvas=OuterRef("pk"))))
    return Expired("canvases", old)


def _chords(cutoff: datetime) -> Expired:
    """Those that wait for a member which will never end, as one that the broker has lost."""
    ended_lately = ChordPart.objects.filter(group_id=OuterRef("pk"), stored_at__gte=cutoff)
    silent = Chord.objects.filter(~Exists(ended_lately), created_at__lt=cutoff)
    for model in WorkerTask, FutureTask:
        # No index leads from a chord to its members, but few chords are silent for so long.
        members = model.objects.filter(HAS_EXTERNAL_ID, headers__contains=OuterRef("pk"))
        silent = silent.exclude(Exists(members))
    return Expired("chords", silent, delete_parts=chords.forget_members)


def _admin_history(cutoff: datetime) -> Expired:
    from django.contrib.admin.models import LogEntry
    from django.contrib.contenttypes.models import ContentType

    ours = ContentType.objects.filter(app_label=TaskRun._meta.app_label)
    return Expired("admin history", LogEntry.objects.filter(content_type__in=ours, action_time__lt=cutoff))


def _months_before(now: datetime, months: conf.Setting[int]) -> datetime:
    return now.astimezone(timezone.get_default_timezone()) - relativedelta(months=months.value)
