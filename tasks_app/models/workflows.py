"""The documents of workflows, the events sent to them, and the keys by which they are found."""

from typing import Any, Self

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from tasks_app.core.options import MAX_LABEL_LENGTH
from tasks_app.models.fields import JSONTextField
from tasks_app.models.loading import LoadedInBulk
from tasks_app.models.runs import TaskRun
from tasks_app.models.tasks import HAS_KEEP

WORKFLOW = "workflow"  # The owner kind of the tasks that work on a run.


class WorkflowRunQuerySet(models.QuerySet["WorkflowRun"]):
    def unfinished(self) -> Self:
        return self.filter(finished_at=None)


class WorkflowRun(LoadedInBulk):
    """One passage of a message through a workflow. `JobQueue` calls it a job."""

    class Status(models.TextChoices):
        NEW = "new"
        PENDING = "pending"
        UNDOING = "undoing"
        DONE = "done"
        FAILED = "failed"
        CANCELLED = "cancelled"

    OVER = frozenset({Status.DONE, Status.FAILED, Status.CANCELLED})

    key = models.CharField("id", max_length=32)
    given_key = models.TextField(null=True, blank=True, help_text="Masked, and null if it is encrypted.")
    store = models.CharField(max_length=MAX_LABEL_LENGTH)
    revision = models.IntegerField(db_default=1)
    status = models.TextField(help_text="A hook may set any text.")
    message = JSONTextField()
    workflow = models.TextField(db_default="", blank=True)
    step = models.TextField(db_default="", blank=True, help_text="The step that it is at or ended at.")
    steps_ahead = JSONTextField(null=True, blank=True, help_text="That step, and those that were to follow.")
    undo = JSONTextField(null=True, blank=True, help_text="The tasks that would undo its steps.")
    queue = models.TextField(db_default="workflow", help_text="Where its deadline and its routing run.")
    waits_for = models.TextField(db_default="", blank=True)
    deadline = models.DateTimeField(null=True, blank=True)
    task_id = models.BigIntegerField(null=True, blank=True, help_text="It has the lock as long as it lives.")
    locked_by = models.TextField(db_default="", blank=True, help_text="Who took the lock outside any task.")
    locked_until = models.DateTimeField(null=True, blank=True)
    created_at = models.DateTimeField(db_default=Now())
    updated_at = models.DateTimeField(db_default=Now())
    finished_at = models.DateTimeField(null=True, blank=True)
    caller_id = models.BigIntegerField(null=True, blank=True, help_text="The task that waits for its result.")
    keep_until = models.DateTimeField(null=True, blank=True, help_text="From `keep` or `keep_failed`.")
    emptied_at = models.DateTimeField(null=True, blank=True, help_text="Only its outcome is left.")

    objects = WorkflowRunQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(name="one_document_per_id", fields=["key", "store"])]
        indexes = [
            models.Index(
                name="belfry_finished_flows", fields=["finished_at"], condition=Q(finished_at__isnull=False)
            ),
            models.Index(name="belfry_flow_keep", fields=["keep_until", "id"], condition=HAS_KEEP),
        ]

    def __str__(self) -> str:
        return f"{self.workflow or 'Job'} {self.id_with_key}"

    @property
    def id_with_key(self) -> str:
        return f"{self.key} (key {self.given_key})" if self.given_key else self.key

    @property
    def meta(self) -> dict[str, Any]:
        meta: dict[str, Any] = self.message["meta"]
        return meta

    @property
    def error(self) -> str:
        return str(self.message.get("error") or "")

    @property
    def document(self) -> dict[str, Any]:
        return {
            "_id": self.key,
            "_rev": self.revision,
            "created": int(self.created_at.timestamp()),
            "updated": int(self.updated_at.timestamp()),
            "status": self.status,
            "message": self.message,
        }

    @property
    def step_runs(self) -> models.QuerySet[TaskRun]:
        """Every finished attempt at its steps, in order."""
        return TaskRun.objects.filter(owner_kind=WORKFLOW, owner_id=self.pk).order_by("id")


class RecordedStep(models.Model):
    """One call that a workflow's function has made on its flow, with the answer that every replay gets."""

    class Kind(models.TextChoices):
        RUN = "run"
        CALL = "call"
        MAP = "map"
        EVENT = "event"
        SLEEP = "sleep"
        UNDO = "undo"

    class Status(models.TextChoices):
        STARTED = "started"
        RETRYING = "retrying"
        WAITING = "waiting"
        SUCCEEDED = "succeeded"
        FAILED = "failed"  # The function has caught that, or is about to be told.
        FATAL = "fatal"  # Its failure has ended the run, so resuming tries it again.

    run = models.ForeignKey(WorkflowRun, models.CASCADE, related_name="recorded_steps", db_index=False)
    name = models.TextField()
    number = models.IntegerField(help_text="Among the run's calls of this name, from 1.")
    kind = models.CharField(max_length=10, choices=Kind)
    digest = models.TextField(blank=True, help_text="Of its arguments, which are not stored.")
    status = models.CharField(max_length=10, choices=Status)
    attempts = models.IntegerField(help_text="How many have ended.")
    has_undo = models.BooleanField()
    duration = models.FloatField(
        null=True, blank=True, help_text="In seconds. Once started, the most allowed."
    )
    result = JSONTextField(null=True, blank=True)
    error_name = models.TextField(blank=True)
    error = models.TextField(blank=True)
    traceback = models.TextField(blank=True)
    batch_id = models.BigIntegerField(null=True, blank=True, help_text="Its children, once they have ended.")
    task_id = models.BigIntegerField(help_text="The task that last wrote it.")
    task_attempt = models.IntegerField()
    created_at = models.DateTimeField()
    updated_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(name="step_is_recorded_once", fields=["run", "name", "number"])
        ]

    def __str__(self) -> str:
        return self.name if self.number == 1 else f"{self.name} #{self.number}"


class WorkflowEvent(models.Model):
    """An event for a run. It is kept after use, so that a second delivery is known for what it is."""

    run = models.ForeignKey(WorkflowRun, models.CASCADE, related_name="events", db_index=False)
    name = models.CharField(max_length=MAX_LABEL_LENGTH)
    event_id = models.CharField(max_length=MAX_LABEL_LENGTH)
    data = JSONTextField(null=True, blank=True)
    received_at = models.DateTimeField(db_default=Now())
    used = models.BooleanField(db_default=False)

    class Meta:
        constraints = [models.UniqueConstraint(name="event_arrives_once", fields=["run", "name", "event_id"])]

    def __str__(self) -> str:
        return f"{self.name} {self.event_id}"


class WorkflowView(models.Model):
    """A view whose keys have been worked out for the documents that are older than it."""

    store = models.CharField(max_length=MAX_LABEL_LENGTH)
    name = models.CharField(max_length=MAX_LABEL_LENGTH)

    class Meta:
        constraints = [models.UniqueConstraint(name="view_is_built_once", fields=["store", "name"])]

    def __str__(self) -> str:
        return self.name


class WorkflowKey(models.Model):
    """The key under which a view holds a run."""

    run = models.ForeignKey(WorkflowRun, models.CASCADE, related_name="keys", db_index=False)
    view = models.CharField(max_length=MAX_LABEL_LENGTH)
    digest = models.CharField(max_length=32, help_text="Of the store, the view and the key.")

    class Meta:
        constraints = [models.UniqueConstraint(name="one_key_per_view", fields=["run", "view"])]
        indexes = [models.Index(name="belfry_view_keys", fields=["digest", "run"])]

    def __str__(self) -> str:
        return f"{self.view} {self.digest}"
