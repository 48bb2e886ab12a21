"""The hot tables: tasks that are due or running, tasks for later, and the bookmarks of schedules."""

from copy import copy
from typing import Self

from django.db import models
from django.db.models import Q
from django.db.models.functions import Cast, Coalesce, Now
from django.db.models.lookups import Contains, Exact

from tasks_app.core import codec, encryption
from tasks_app.core.options import DEFAULT_QUEUE, MAX_LABEL_LENGTH
from tasks_app.models.fields import JSONTextField
from tasks_app.models.loading import LoadedInBulk

BATCH = "batch"  # The owner kind of a batch's members.

READY = Q(lock_token__isnull=True, parked=False)
RUNNING = Q(lock_token__isnull=False)
PARKED = Q(parked=True)
HAS_EXTERNAL_ID = Q(external_id__isnull=False)
ENCRYPTED = Q(Contains(Cast("options", models.TextField()), encryption.IN_OPTIONS))
HAS_KEEP = Q(keep_until__isnull=False)


def _has(column: str) -> Q:
    return Q(**{f"{column}__isnull": False})


def claimed_with(token: int) -> Exact:
    """For rows that are found by id, like `dialects.TOKEN_OR_ZERO`."""
    return Exact(Coalesce("lock_token", 0, output_field=models.BigIntegerField()), token)


class Call(LoadedInBulk):
    """What was asked for. A task carries it from table to table, and into its history."""

    type = models.CharField(max_length=MAX_LABEL_LENGTH)
    name = models.CharField(max_length=MAX_LABEL_LENGTH, null=True, blank=True)
    queue = models.CharField(max_length=MAX_LABEL_LENGTH, db_default=DEFAULT_QUEUE)
    data = JSONTextField()
    options = JSONTextField(default=dict)
    headers = JSONTextField(null=True, blank=True)
    external_id = models.TextField(null=True, blank=True, help_text="Its id elsewhere, such as in Celery.")
    attempt = models.IntegerField(db_default=1)
    owner_kind = models.CharField(max_length=20, null=True, blank=True)
    owner_id = models.BigIntegerField(null=True, blank=True)
    owner_step = models.IntegerField(null=True, blank=True)
    create_time = models.DateTimeField(db_default=Now())

    class Meta:
        abstract = True

    @property
    def is_encrypted(self) -> bool:
        return isinstance(self.options, dict) and bool(self.options.get("encrypt"))

    def decrypted(self) -> Self:
        """Return the row to read, not to save. If it is encrypted, that is a copy, or MissingKey."""
        if not self.is_encrypted:
            return self
        row = copy(self)
        loaded = vars(row)  # Without the fields that the query left out.
        for name in loaded.keys() & {"data", "result"}:
            loaded[name] = encryption.decrypt_value(loaded[name])
        for name in loaded.keys() & {"output", "log"}:
            loaded[name] = encryption.decrypt(loaded[name])
        if encryption.is_encrypted(loaded.get("traceback", "")):
            loaded["error"], loaded["traceback"] = codec.decode(encryption.decrypt(loaded["traceback"]))
        return row


class LiveTask(Call):
    priority = models.IntegerField(db_default=0)
    attempts = models.IntegerField(db_default=1, help_text="The number of the last attempt allowed.")
    crashes = models.SmallIntegerField(db_default=0)
    alone = models.BooleanField(db_default=False, help_text="Never claimed together with another task.")
    max_running = models.IntegerField(null=True, blank=True)
    keys = models.TextField(null=True, blank=True, help_text="As JSON, its key under each of its limits.")
    order_key = models.BigIntegerField(null=True, blank=True)
    unique_key = models.BigIntegerField(null=True, blank=True)
    fair_key = models.BigIntegerField(null=True, blank=True)
    is_retry = models.BooleanField(db_default=False)
    unknown_since = models.DateTimeField(null=True, blank=True)
    progress = JSONTextField(null=True, blank=True, help_text="How much is done, and of how much.")

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self.type} #{self.pk}"


class WorkerTask(LiveTask):
    """A task that is due. It is ready, parked behind a full limit, or locked by whoever runs it."""

    id = models.BigAutoField(primary_key=True)
    due_time = models.DateTimeField(db_default=Now(), help_text="When this attempt began to wait.")
    virtual_time = models.BigIntegerField(db_default=0, help_text="Its place among fair tasks, or 0.")
    is_moved_up = models.BooleanField(db_default=False, help_text="It has an unused turn of its key.")
    parked = models.BooleanField(db_default=False)
    limit_key = models.BigIntegerField(null=True, blank=True, help_text="What it is, or was last, parked on.")
    in_sequence = models.BooleanField(db_default=False, help_text="Its claim runs one task at a time.")
    cancelled = models.BooleanField(db_default=False, help_text="Asked to stop while it was running.")
    lock_token = models.BigIntegerField(null=True, blank=True)
    lock_key = models.BigIntegerField(db_default=0)
    lock_time = models.DateTimeField(null=True, blank=True)
    # The first release knows the column by the field's name, so its processes can lock no task.
    lock_update_time = models.DateTimeField(null=True, blank=True, db_column="lock_renewed_at")
    worker = models.TextField(null=True, blank=True, help_text="Empty for a lock taken by hand.")
    output = models.TextField(null=True, blank=True)
    log = models.TextField(null=True, blank=True)

    class Meta:
        verbose_name = "task"
        indexes = [
            models.Index(
                name="belfry_ready", fields=["queue", "-priority", "virtual_time", "id"], condition=READY
            ),
            models.Index(name="belfry_ready_by_type", fields=["type", "name"], condition=READY),
            models.Index(name="belfry_running", fields=["type", "lock_time"], condition=RUNNING),
            models.Index(name="belfry_running_keyed", fields=["lock_time"], condition=RUNNING & _has("keys")),
            models.Index(
                name="belfry_order", fields=["order_key", "is_retry", "id"], condition=_has("order_key")
            ),
            models.Index(
                name="belfry_unique", fields=["unique_key", "is_retry", "id"], condition=_has("unique_key")
            ),
            models.Index(
                name="belfry_fair_lines",
                fields=["fair_key", "limit_key", "virtual_time", "id"],
                condition=_has("fair_key"),
            ),
            models.Index(
                name="belfry_parked",
                fields=["limit_key", "queue", "-priority", "virtual_time", "id"],
                condition=PARKED,
            ),
            models.Index(name="belfry_parked_by_type", fields=["type", "name"], condition=PARKED),
            models.Index(name="belfry_task_owner", fields=["owner_id"], condition=Q(owner_id__isnull=False)),
            models.Index(name="belfry_task_external_id", fields=["external_id"], condition=HAS_EXTERNAL_ID),
        ]
        constraints = [
            models.CheckConstraint(name="parked_task_is_not_locked", condition=~(PARKED & RUNNING)),
            models.CheckConstraint(name="not_moved_by_the_first_release", condition=~Q(limit_key=0)),
        ]


class FutureTask(LiveTask):
    """A task that is not yet due. It has its id from the worker table, and keeps it."""

    id = models.BigIntegerField(primary_key=True)
    execution_time = models.DateTimeField(db_index=True)
    # Only the first release writes this, and copies it when it moves a task. The worker table refuses the 0,
    # so its processes cannot move a newer row, whose other columns they would drop.
    limit_key = models.BigIntegerField(null=True, blank=True, db_default=0)

    class Meta:
        indexes = [
            models.Index(name="belfry_future_by_type", fields=["type", "name"]),
            models.Index(name="belfry_future_lane", fields=["queue", "priority", "execution_time"]),
            models.Index(
                name="belfry_future_order",
                fields=["order_key", "is_retry", "execution_time"],
                condition=_has("order_key"),
            ),
            models.Index(
                name="belfry_future_unique", fields=["unique_key", "is_retry"], condition=_has("unique_key")
            ),
            models.Index(
                name="belfry_future_owner", fields=["owner_id"], condition=Q(owner_id__isnull=False)
            ),
            models.Index(name="belfry_future_external_id", fields=["external_id"], condition=HAS_EXTERNAL_ID),
        ]


class StartMark(models.Model):
    """How far a claim has got. See `engine.claiming.marks`."""

    pk = models.CompositePrimaryKey("token", "position")
    token = models.BigIntegerField()
    position = models.IntegerField()
    starts = models.BigIntegerField(null=True, blank=True)
    ended = models.TextField(null=True, blank=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Mark {self.position} of claim {self.token}"


class Checkpoint(models.Model):
    """See `engine.tasks.checkpoints`. It has no foreign key, which would lock its task's row."""

    pk = models.CompositePrimaryKey("task_id", "name")
    task_id = models.BigIntegerField()
    name = models.TextField(help_text="It tells a task's own checkpoint from the cursors of its loops.")
    value = models.TextField(null=True, blank=True, help_text="As JSON.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"Checkpoint {self.name!r} of task {self.task_id}"


class CancelRequest(models.Model):
    """The cancel of a running task, between the commit that asked for it and its mark on the task."""

    task_id = models.BigIntegerField()

    def __str__(self) -> str:
        return f"Cancel task {self.task_id}"


class RecurrentTask(models.Model):
    """A schedule's bookmark: the last slot that was handed out, and when to look again."""

    name = models.CharField(max_length=MAX_LABEL_LENGTH)
    type = models.CharField(max_length=MAX_LABEL_LENGTH)
    owner_kind = models.CharField(max_length=20, null=True, blank=True)
    owner_id = models.BigIntegerField(null=True, blank=True)
    last_execution_time = models.DateTimeField(null=True, blank=True)
    next_execution_time = models.DateTimeField(null=True, blank=True, db_index=True)
    holiday_check_time = models.DateTimeField(
        null=True, blank=True, help_text="When a slot may next be skipped for a holiday."
    )
    last_worker_task_id = models.BigIntegerField(null=True, blank=True, db_index=True)
    note = models.TextField(null=True, blank=True, help_text="What its owner remembers from the last firing.")
    last_worker_status = models.SmallIntegerField(null=True, blank=True)
    last_worker_running_time = models.FloatField(null=True, blank=True)
    create_time = models.DateTimeField(db_default=Now())
    change_time = models.DateTimeField(db_default=Now())

    class Meta:
        verbose_name = "schedule"
        indexes = [
            models.Index(
                name="belfry_holiday_checks",
                fields=["holiday_check_time"],
                condition=models.Q(holiday_check_time__isnull=False),
            ),
        ]
        constraints = [
            models.UniqueConstraint(name="one_bookmark_per_schedule", fields=["type", "name"]),
            models.UniqueConstraint(name="one_bookmark_per_owner", fields=["owner_kind", "owner_id"]),
        ]

    def __str__(self) -> str:
        return f"{self.type}: {self.name}"
