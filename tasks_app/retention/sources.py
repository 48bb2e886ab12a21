"""Where an erasure looks, and what it does with a row that holds the value.

Every column of text in these tables is searched, also one that is added later, unless `EXEMPT` names it.
A test fails for a table that is in neither list.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from django.apps import apps
from django.db.models import Exists, Model, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Substr

from tasks_app import models
from tasks_app.celery import backend
from tasks_app.models.notifications import UNSENT
from tasks_app.models.tasks import Checkpoint
from tasks_app.retention import needs

TEXT_TYPES = {"CharField", "TextField", "JSONField", "BinaryField"}

TASKS, JOB_RUNS, WORKFLOW_RUNS, CANVASES = "tasks", "job runs", "workflow runs", "canvases"


class Treatment(Enum):
    RECORD = auto()  # The row is part of a task, a run or a canvas, which `removal` takes away as a whole.
    DELETE = auto()
    BLANK = auto()  # The row must stay, so only the columns that hold the value are overwritten.
    LIVE = auto()  # It is work that has yet to be done.
    DEFINITION = auto()  # Somebody has set it up, and must decide what takes its place.


@dataclass(frozen=True, eq=False)
class Source:
    model: type[Model]
    label: str  # What reports call its records.
    treatment: Treatment
    key: str = "pk"  # The column with the id of the record.
    only: tuple[str, ...] = ()  # For columns that are treated unlike the rest of their table.
    among: Q = field(default_factory=Q)  # The rows that are Belfry's.
    is_over: Q = field(default_factory=Q)  # The rows that may be deleted or blanked.
    blanks: Mapping[str, Any] = field(default_factory=dict)  # For columns that cannot take any text.

    @property
    def rows(self) -> QuerySet[Any]:
        return QuerySet(self.model).filter(self.among)

    @property
    def columns(self) -> list[str]:
        others = {name for source in _OWN if source.model is self.model for name in source.only}
        left_out = others.union(EXEMPT.get(self.model, ()))
        return [*self.only] or [name for name in text_columns(self.model) if name not in left_out]


def text_columns(model: type[Model]) -> list[str]:
    return [each.name for each in model._meta.concrete_fields if each.get_internal_type() in TEXT_TYPES]


_CALL = ("type", "queue", "owner_kind")

# These hold only Belfry's own words, digests, and the names of code, queues and machines.
EXEMPT: dict[type[Model], tuple[str, ...]] = {
    models.ApiToken: ("hint", "digest"),
    models.AgentCursor: ("key",),
    models.Beat: ("id", "host"),
    models.BrokerBinding: ("exchange", "routing_key", "pattern", "queue"),
    models.BrokerMessage: ("queue",),
    models.CanvasPart: ("type",),
    models.CeleryResult: ("state",),
    models.Chord: ("content_type", "content_encoding", "queue"),
    models.ChordPart: ("state",),
    models.DeclaredLimits: ("type", "limits"),
    models.FutureTask: _CALL,
    models.IdempotencyKey: ("digest", "request"),
    models.Job: ("missed", "overlap", "change_reason_code", "last_status"),
    models.JobRun: ("status", "trigger", "skip_reason", "skip_detail", "slot_zone"),
    models.JobVersion: ("missed", "overlap", "change_reason_code"),
    models.LoggedAction: ("kind",),
    models.Notification: ("kind", "delivery", "run_model", "run_id"),
    models.OpenSlot: ("slot_zone",),
    models.PendingEnding: ("recipient",),
    models.Queue: ("name",),
    models.Recipient: ("delivery",),
    models.RecordedStep: ("kind", "digest", "status"),
    models.RecurrentTask: ("type", "owner_kind"),
    models.SharedSignatures: ("digest", "content_type", "content_encoding"),
    models.StatisticsCursor: ("last_minute",),
    models.Submission: ("key",),
    models.Suspension: ("exempt_jobs",),
    models.TaskBatch: ("status", "enqueued_callbacks"),
    models.TaskCanvas: ("name",),
    models.TaskRun: (*_CALL, "status", "worker"),
    models.TypeStatistics: ("type", "numbers"),
    models.Worker: ("id", "host", "queues", "excluded_queues", "celery_queues", "workflow_code"),
    models.WorkerTask: (*_CALL, "worker"),
    models.WorkflowKey: ("view", "digest"),
    models.WorkflowRun: ("key", "store", "workflow", "step", "steps_ahead", "queue"),
    models.WorkflowView: ("store", "name"),
}

_CALL_ID = Substr(OuterRef("key"), Value(len(backend.TASK) + 1))
_CALL_IS_OVER = Q(*(~Exists(table.objects.filter(external_id=_CALL_ID)) for table in needs.LIVE_TABLES))
_MAIL_IS_SENT = ~Exists(models.Notification.objects.filter(UNSENT, pk=OuterRef("notification")))

# What is live comes first. A task that ends during the search is then found in one table or the other.
_OWN = (
    Source(models.BrokerMessage, "broker messages", Treatment.LIVE),
    Source(models.FutureTask, TASKS, Treatment.LIVE),
    Source(models.WorkerTask, TASKS, Treatment.LIVE),
    Source(models.StartMark, "claims", Treatment.LIVE, "token"),
    Source(models.PendingEnding, TASKS, Treatment.LIVE, "task_id"),
    Source(models.Chord, "chords", Treatment.LIVE),
    Source(models.ChordPart, "chords", Treatment.LIVE, "group_id"),
    Source(models.ArmedCounter, "counters", Treatment.LIVE),
    Source(models.CounterShare, "counters", Treatment.LIVE, "key"),
    Source(models.Revocation, "revocations", Treatment.LIVE),
    Source(models.Ping, "pings", Treatment.LIVE),
    Source(models.AgentCursor, "agents' cursors", Treatment.LIVE),
    Source(Checkpoint, TASKS, Treatment.RECORD, "task_id"),
    Source(models.TaskRun, TASKS, Treatment.RECORD, "task_id"),
    Source(models.JobRun, JOB_RUNS, Treatment.RECORD),
    Source(models.WorkflowRun, WORKFLOW_RUNS, Treatment.RECORD),
    Source(models.RecordedStep, WORKFLOW_RUNS, Treatment.RECORD, "run"),
    Source(models.WorkflowEvent, WORKFLOW_RUNS, Treatment.RECORD, "run"),
    Source(models.CanvasPart, CANVASES, Treatment.RECORD, "canvas"),
    Source(models.SharedSignatures, CANVASES, Treatment.RECORD, "canvas"),
    Source(models.CeleryResult, "Celery results", Treatment.DELETE, is_over=_CALL_IS_OVER),
    Source(models.Notification, "notifications", Treatment.DELETE, is_over=~UNSENT),
    Source(models.Recipient, "recipients of notifications", Treatment.DELETE, is_over=Q(_MAIL_IS_SENT)),
    Source(models.AlertCounter, "alert counters", Treatment.DELETE),
    Source(models.TaskBatch, "batches", Treatment.BLANK, is_over=Q(finished_at__isnull=False)),
    Source(models.JobRun, "starters of job runs", Treatment.BLANK, only=("triggered_by",)),
    Source(models.Job, "last errors of jobs", Treatment.BLANK, only=("last_error",)),
    Source(models.LoggedAction, "logged actions", Treatment.BLANK),
    # Without its row, a form that is sent again would act again.
    Source(models.Submission, "sent forms", Treatment.BLANK, blanks={"messages": [], "location": "/"}),
    Source(models.Suspension, "suspensions", Treatment.BLANK),
    Source(models.Job, "jobs", Treatment.DEFINITION),
    Source(models.JobVersion, "versions of the jobs", Treatment.DEFINITION, "job"),
    Source(models.FollowUp, "jobs", Treatment.DEFINITION, "job"),
    Source(models.RecurrentTask, "schedules", Treatment.DEFINITION),
    Source(models.DeclaredRow, "entries of the beat schedule", Treatment.DEFINITION),
    Source(models.LimitOverride, "limits", Treatment.DEFINITION),
    Source(models.Tenant, "tenants", Treatment.DEFINITION),
    Source(models.Departure, "former members of tenants", Treatment.DEFINITION),
    Source(models.ApiToken, "API tokens", Treatment.DEFINITION),
)


def all_sources() -> Iterator[Source]:
    yield from _OWN
    if apps.is_installed("django.contrib.admin"):
        yield Source(
            apps.get_model("admin.LogEntry"),
            "entries of the admin's history",
            Treatment.BLANK,
            only=("object_id", "object_repr", "change_message"),
            among=Q(content_type__app_label=models.TaskRun._meta.app_label),
        )
