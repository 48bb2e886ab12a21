"""What the gate has to remember beside the tasks themselves. See `engine.gate`."""

from django.db import models


class RateBucket(models.Model):
    """The starts under one key of a rate that leave its window at the same time.

    At `until`, upkeep deletes it and wakes the tasks that are parked on its key. So a bucket with no starts
    is how a pace or a debounce asks to be woken at a time.
    """

    pk = models.CompositePrimaryKey("limit_key", "until")
    limit_key = models.BigIntegerField()
    until = models.BigIntegerField(db_index=True, help_text="Microseconds since the epoch.")
    starts = models.IntegerField()
    # A key is a digest, which does not say whose it is. Only the page of limits needs these two.
    rate = models.BigIntegerField(null=True, blank=True, help_text="The digest of the rate's name.")
    task_id = models.BigIntegerField(null=True, blank=True, help_text="One of the tasks that it counts.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.starts} starts until {self.until}"


class LimitOverride(models.Model):
    """A size that holds in the place of the one that tasks were given. For a pace it is the seconds apart."""

    name = models.TextField(primary_key=True)
    size = models.FloatField()

    class Meta:
        default_permissions = ("view",)
        verbose_name = "limit"

    def __str__(self) -> str:
        return self.name


class DeclaredLimits(models.Model):
    """The limits of a task type in the code of the worker that started last. Times are since the epoch."""

    type = models.TextField(primary_key=True)
    limits = models.TextField(help_text="As JSON.")
    worker_started = models.FloatField()
    renewed = models.FloatField()

    class Meta:
        default_permissions = ()
        verbose_name_plural = "declared limits"

    def __str__(self) -> str:
        return f"The limits of {self.type}"


class FairClock(models.Model):
    """The virtual time that has been reached among the fair tasks of one queue and priority."""

    lane = models.BigIntegerField(primary_key=True)
    virtual_time = models.BigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Virtual time {self.virtual_time}"


class AbsorbedCall(models.Model):
    """A waiting call that another of its `unique` key has started for. Writing this locks neither task."""

    task_id = models.BigIntegerField(primary_key=True)
    leader_id = models.BigIntegerField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Task {self.task_id} in task {self.leader_id}"
