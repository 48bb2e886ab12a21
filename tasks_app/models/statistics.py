"""Numbers for each task type, added up from the history so that they outlast it."""

from django.db import models

from tasks_app.core.options import MAX_LABEL_LENGTH


class TypeStatistics(models.Model):
    """The attempts at one task type that ended in one stretch of time."""

    width = models.IntegerField(help_text="The stretch's length in seconds, or 0 for all time.")
    start = models.BigIntegerField(help_text="In seconds since the epoch, or 0 for all time.")
    type = models.CharField(max_length=MAX_LABEL_LENGTH)
    numbers = models.TextField(help_text="As JSON.")

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(name="one_row_per_type_and_stretch", fields=["width", "start", "type"])
        ]

    def __str__(self) -> str:
        return f"{self.type} in {self.width} s from {self.start}"


class StatisticsCursor(models.Model):
    """How far the history has been added up. There is one row."""

    last_run_id = models.BigIntegerField(default=0)
    last_minute = models.JSONField(default=list, help_text="Rows of second, queue, status and count.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Counted up to run {self.last_run_id}"
