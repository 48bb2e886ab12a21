"""Final outcomes on their way to whoever follows their tasks."""

from django.db import models
from django.db.models.functions import Now


class PendingEnding(models.Model):
    """An ending that its owner, or an observer, could not take when the task was settled."""

    recipient = models.TextField(help_text="An owner kind, or an observer.")
    owner_id = models.BigIntegerField(null=True, blank=True, db_index=True)
    task_id = models.BigIntegerField(db_index=True)
    outcome = models.TextField(help_text="As JSON, and whole, since the task's history may be purged first.")
    faults = models.IntegerField(db_default=0)
    retry_at = models.DateTimeField(db_default=Now())
    reported = models.BooleanField(db_default=False)

    def __str__(self) -> str:
        return f"The ending of task {self.task_id}, for the {self.recipient}"
