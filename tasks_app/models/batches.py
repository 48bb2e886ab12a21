"""Sets of tasks that end together."""

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now

from tasks_app.core.options import MAX_LABEL_LENGTH
from tasks_app.models.fields import JSONTextField
from tasks_app.models.runs import TaskRun
from tasks_app.models.tasks import BATCH

CANCELLING = Q(finished_at=None, is_cancelled=True)


class TaskBatch(models.Model):
    """The row of a `Batch`. Its members have it as their owner, and a counter says how far they are."""

    class Status(models.TextChoices):
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        CANCELLED = "cancelled"

    name = models.CharField(max_length=MAX_LABEL_LENGTH)
    status = models.CharField(max_length=10, choices=Status, default=Status.RUNNING)
    is_map = models.BooleanField(default=False, help_text="Its members are numbered, and their results kept.")
    workflow_run_id = models.BigIntegerField(null=True, blank=True, help_text="The run whose map it is.")
    is_cancelled = models.BooleanField(default=False)
    on_finish = models.TextField(null=True, blank=True, help_text="A task as JSON, until it is enqueued.")
    on_success = models.TextField(null=True, blank=True, help_text="A task as JSON, until it is enqueued.")
    enqueued_callbacks = JSONTextField(null=True, blank=True, help_text="The type and the id of each.")
    created_at = models.DateTimeField(db_default=Now())
    finished_at = models.DateTimeField(null=True, blank=True, db_index=True)

    class Meta:
        verbose_name = "batch"
        verbose_name_plural = "batches"
        indexes = [
            models.Index(
                name="belfry_maps_of_run",
                fields=["workflow_run_id"],
                condition=Q(workflow_run_id__isnull=False),
            )
        ]

    def __str__(self) -> str:
        return f"Batch {self.name} #{self.pk}"

    @property
    def member_runs(self) -> models.QuerySet[TaskRun]:
        """The last attempt of each member that is over, but for those that have been retried."""
        return TaskRun.objects.filter(owner_kind=BATCH, owner_id=self.pk, final=True, retried_as=None)
