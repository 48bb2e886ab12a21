"""What has expired by the settings. Nothing that is live or current ever has, whatever its age.

Nor has a record with a `keep_until` of its own, which is left to `keep`.
"""

from datetime import datetime, timedelta
from typing import Annotated

import msgspec
from django.apps import apps
from django.db.models import Exists, F, OuterRef, Q, QuerySet
from django.db.models.functions import Coalesce

from tasks_app import conf
from tasks_app.celery.results import chords
from tasks_app.core.keeping import months_before
from tasks_app.models import (
    FutureTask,
    JobRun,
    JobVersion,
    LoggedAction,
    OpenSlot,
    RunStatus,
    TaskRun,
    WorkerTask,
)
from tasks_app.models.batches import TaskBatch
from tasks_app.models.celery import Chord, ChordPart
from tasks_app.models.job_runs import UNFINISHED
from tasks_app.models.jobs import JOB
from tasks_app.models.notifications import UNSENT, AlertCounter, Notification
from tasks_app.models.runs import UNSUCCESSFUL_BY_TASK
from tasks_app.models.tasks import BATCH, HAS_EXTERNAL_ID, HAS_KEEP
from tasks_app.models.tokens import IdempotencyKey
from tasks_app.models.workflows import WORKFLOW, WorkflowRun
from tasks_app.retention import needs
from tasks_app.retention.sweep import Expired

Days = Annotated[int, msgspec.Meta(ge=1, le=36500)]

KEEP_VERSIONS = conf.Setting("CN_VERSIONAGE", conf.Months, 12)
KEEP_MESSAGES = conf.Setting("KEEP_INBOX_MESSAGES", conf.Months, 12)
KEEP_SUCCESSES = conf.Setting("SCHEDULER_KEEP_SUCCESSFUL_DAYS", Days, 7)


def expired_logs(now: datetime) -> list[Expired]:
    cutoff = months_before(now, conf.KEEP_LOGS)
    success_cutoff = max(cutoff, now - timedelta(days=KEEP_SUCCESSES.value))
    workflow_runs = WorkflowRun.objects.filter(finished_at__lt=cutoff, keep_until=None)
    return [
        _job_runs(cutoff),
        Expired("workflow runs", workflow_runs, WORKFLOW, may_revive=True),
        _task_runs(now, cutoff, success_cutoff),
        _batches(cutoff),
        _chords(cutoff),
        _canvases(success_cutoff),
        Expired("open slots", OpenSlot.objects.filter(noted_at__lt=cutoff)),
        Expired("idempotency keys", IdempotencyKey.objects.filter(created_at__lt=success_cutoff)),
        Expired("logged actions", LoggedAction.objects.filter(time__lt=cutoff)),
        *([_admin_history(cutoff)] if apps.is_installed("django.contrib.admin") else []),
    ]


def expired_versions(now: datetime) -> list[Expired]:
    """A version ages from when it was replaced. A job keeps its newest, even when it has been deleted."""
    in_use = JobRun.objects.filter(UNFINISHED | HAS_KEEP, job=OuterRef("job"), version=OuterRef("version"))
    # The join also locks the job, so that no run is resumed in a version that is being deleted.
    replaced = JobVersion.objects.filter(version__lt=F("job__version"))
    old = replaced.filter(~Exists(in_use), valid_to__lt=months_before(now, KEEP_VERSIONS))
    return [Expired("job versions", old, may_revive=True)]


def expired_messages(now: datetime) -> list[Expired]:
    cutoff = months_before(now, KEEP_MESSAGES)
    return [
        Expired("notifications", Notification.objects.filter(~UNSENT, created_at__lt=cutoff)),
        Expired("alert counters", AlertCounter.objects.filter(hour_ends_at__lt=cutoff)),
    ]


def kept_failures(now: datetime) -> QuerySet[TaskRun]:
    """Those that somebody may yet retry."""
    by_setting = Q(keep_until=None, finished_at__gte=months_before(now, conf.KEEP_LOGS))
    failures = TaskRun.objects.filter(UNSUCCESSFUL_BY_TASK, final=True, retried_as=None)
    return failures.filter(by_setting | Q(keep_until__gt=now))


def _job_runs(cutoff: datetime) -> Expired:
    finished = JobRun.objects.filter(finished_at__isnull=False, triggered_at__lt=cutoff, keep_until=None)
    old = finished.alias(began=Coalesce("started_at", "triggered_at")).filter(began__lt=cutoff)
    # A stretch of skipped slots grows for as long as its cause lasts.
    over = old.exclude(status=JobRun.Status.SKIPPED, finished_at__gte=cutoff)
    return Expired("job runs", over, JOB, may_revive=True)


def _batches(cutoff: datetime) -> Expired:
    """A run that is resumed reads the results of its maps again."""
    runs = WorkflowRun.objects.filter(Q(finished_at=None) | HAS_KEEP, pk=OuterRef("workflow_run_id"))
    old = TaskBatch.objects.filter(~Exists(runs), finished_at__lt=cutoff)
    return Expired("batches", old, BATCH, may_revive=True)


def _task_runs(now: datetime, cutoff: datetime, success_cutoff: datetime) -> Expired:
    """The attempts of tasks that are over. Steps stay for as long as the run that they belong to."""
    old = TaskRun.objects.filter(
        Q(status=RunStatus.SUCCEEDED) | Q(finished_at__lt=cutoff),
        ~needs.is_live("task_id"),
        ~needs.has_keep(),
        finished_at__lt=success_cutoff,
    )
    needed = needs.READ_BY_BATCH | needs.read_by_canvas(kept_failures(now))
    return Expired("task runs", old.exclude(owner_kind__in=(JOB, WORKFLOW)).exclude(needed))


def _canvases(success_cutoff: datetime) -> Expired:
    """A canvas goes with the last record of its tasks."""
    without_records = needs.canvases_without_tasks(*needs.LIVE_TABLES, TaskRun)
    return Expired("canvases", without_records.filter(created_at__lt=success_cutoff))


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
