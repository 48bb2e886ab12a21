"""The history of tasks."""

from functools import cached_property
from typing import Any

from django.db import models
from django.db.models import Q

from tasks_app.core.trimming import RESULT_HEADER
from tasks_app.models.fields import JSONTextField
from tasks_app.models.tasks import HAS_EXTERNAL_ID, HAS_KEEP, Call


class RunStatus(models.TextChoices):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    TIMED_OUT = "timed_out", "Timed out"
    LOST = "lost", "Worker lost"
    CANCELLED = "cancelled"
    POSTPONED = "postponed"
    FORWARDED = "forwarded", "Sent to the broker"


SUCCEEDED = RunStatus.SUCCEEDED  # For loops over all outcomes: Python 3.11 is slow to look up a member.
FAILURES = frozenset({RunStatus.FAILED, RunStatus.TIMED_OUT, RunStatus.LOST})
UNREPEATABLE = frozenset({RunStatus.SUCCEEDED, RunStatus.FORWARDED})  # Nobody can retry a task that ended so.
# Only a query that repeats this gets the index. PostgreSQL would read all of it for those that go by time.
UNSUCCESSFUL_BY_TASK = ~Q(status="succeeded") & Q(task_id__gt=0)
# A failure that somebody may yet retry or dismiss. That of a step is taken up with its run.
OPEN_FAILURE = Q(
    status__in=sorted(map(str, FAILURES)), final=True, owner_step=None, retried_as=None, dismissed_at=None
)


class TaskRun(Call):
    """The record of one finished attempt at a task."""

    task_id = models.BigIntegerField(db_index=True)
    status = models.CharField(max_length=10, choices=RunStatus)
    final = models.BooleanField(help_text="No further attempt follows.")
    worker = models.TextField(null=True, blank=True)
    due_at = models.DateTimeField(null=True, blank=True, help_text="When it began to wait.")
    started_at = models.DateTimeField(null=True, blank=True)
    finished_at = models.DateTimeField(db_index=True)
    duration = models.FloatField(null=True, blank=True, help_text="In seconds.")
    result = JSONTextField(null=True, blank=True)
    error = models.TextField(db_default="", blank=True)
    traceback = models.TextField(db_default="", blank=True)
    output = models.TextField(null=True, blank=True)
    log = models.TextField(null=True, blank=True)
    progress = JSONTextField(null=True, blank=True, help_text="How much is done, and of how much.")
    exit_code = models.IntegerField(null=True, blank=True)
    absorbed_by = models.BigIntegerField(null=True, blank=True, help_text="The task that ran in its place.")
    external_result = models.TextField(null=True, blank=True, help_text="For whoever knows its external id.")
    retried_as = models.BigIntegerField(
        null=True, blank=True, help_text="The task that was made to retry it."
    )
    dismissed_at = models.DateTimeField(null=True, blank=True, help_text="Its failure needs nothing more.")
    keep_until = models.DateTimeField(null=True, blank=True, help_text="From `keep` or `keep_failed`.")

    class Meta:
        indexes = [
            # Failures lie scattered among the other runs, so they are counted from the index alone.
            models.Index(
                name="belfry_run_unsuccessful",
                fields=["finished_at", "id", "status", "queue"],
                condition=~Q(status="succeeded"),
            ),
            models.Index(name="belfry_task_unsuccessful", fields=["task_id"], condition=UNSUCCESSFUL_BY_TASK),
            models.Index(
                name="belfry_run_open_failures", fields=["finished_at", "id", "type"], condition=OPEN_FAILURE
            ),
            models.Index(name="belfry_run_owner", fields=["owner_id"], condition=Q(owner_id__isnull=False)),
            models.Index(name="belfry_run_external_id", fields=["external_id"], condition=HAS_EXTERNAL_ID),
            models.Index(name="belfry_run_keep", fields=["keep_until", "id"], condition=HAS_KEEP),
        ]

    def __str__(self) -> str:
        return f"{self.type} #{self.task_id}, attempt {self.attempt}"

    @property
    def can_be_repeated(self) -> bool:
        """Only such a run is sure to have its real arguments. See `engine.settling.history`."""
        return self.final and self.status not in UNREPEATABLE and not self.retried_as

    @cached_property
    def shown_result(self) -> Any:
        """The result for pages to mask. Where it repeats a secret that is gone, that is masked already."""
        return self.headers.get(RESULT_HEADER, self.result) if isinstance(self.headers, dict) else self.result
