"""Jobs, their past versions, and the tenants that they belong to. Change them through `tasks_app.jobs`."""

from datetime import datetime
from typing import Any, Self
from uuid import uuid4

from django.conf import settings
from django.db import models
from django.db.models import F, OuterRef, Q, Subquery
from django.db.models.functions import Now

from tasks_app.core import accounts
from tasks_app.core.options import MAX_LABEL_LENGTH
from tasks_app.models.fields import JSONTextField
from tasks_app.models.loading import LoadedInBulk
from tasks_app.models.tasks import RecurrentTask

JOB = "job"  # The owner kind of a job's bookmark and of its steps' tasks.
Columns = dict[str, Any]  # Some or all of a job's fields by name, as they are stored.
ALL_TENANTS = "tasks_app.access_all_tenants"


class Tenant(models.Model):
    name = models.CharField(max_length=MAX_LABEL_LENGTH, unique=True)
    if accounts.exist():
        members = models.ManyToManyField(settings.AUTH_USER_MODEL, blank=True, related_name="belfry_tenants")

    def __str__(self) -> str:
        return self.name


class Departure(models.Model):
    """An account that has left a tenant. It is remembered so that leaving never makes anybody an operator."""

    ANYBODY = "*"  # A tenant was deleted, so having none no longer means that they were never used.

    account = models.TextField(primary_key=True, help_text="Its primary key.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.account


class Missed(models.TextChoices):
    LATEST = "latest", "Catch up with one run"
    SKIP = "skip", "Skip them"
    ALL = "all", "Run every one"


class Overlap(models.TextChoices):
    WAIT = "wait", "The newest slot waits"
    SKIP = "skip", "Skip the slot"
    ALLOW = "allow", "Run side by side"


class ChangeReason(models.TextChoices):
    NEW_RECORD = "system.new_record", "Created"
    UPDATE = "system.update", "Changed"
    IMPORT = "system.import", "Imported"
    RESTORE = "system.restore", "Restored an earlier version"
    EXTERNAL = "system.external_change", "Changed directly in the database"
    CORRECTION = "common.correction", "Corrected a mistake"
    MAINTENANCE = "common.maintenance", "Maintenance"
    OTHER = "common.other", "Other"


class Definition(LoadedInBulk):
    """What a job does, and when."""

    name = models.CharField(max_length=MAX_LABEL_LENGTH)
    description = models.TextField(blank=True)
    schedule = JSONTextField()
    steps = JSONTextField()
    options = JSONTextField(default=dict, blank=True, help_text="Task options for every step.")
    params = JSONTextField("parameters", null=True, blank=True, help_text="Their defaults, by name.")
    is_active = models.BooleanField(default=True)
    missed = models.CharField("missed slots", max_length=10, choices=Missed, default=Missed.LATEST)
    overlap = models.CharField(max_length=10, choices=Overlap, default=Overlap.WAIT)
    max_parallel_runs = models.PositiveIntegerField(default=1, help_text="Runs beyond this many overlap.")
    spread = models.FloatField(null=True, blank=True, help_text="Up to so many seconds from slot to start.")
    expect_success_every = models.FloatField(null=True, blank=True, help_text="In seconds.")
    ping_urls = JSONTextField("ping URLs", null=True, blank=True, help_text="By event.")
    notify = JSONTextField(default=list, blank=True, help_text="Further addresses for failure mail.")
    party_id = models.UUIDField(null=True, blank=True)
    origin = models.TextField(blank=True, help_text="What maintains the job, such as settings or a crontab.")
    metadata = JSONTextField(default=dict, blank=True, help_text="Kept for the writer. No run reads it.")

    class Meta:
        abstract = True


class Revision(Definition):
    """A definition, with who wrote it, when and why."""

    version = models.PositiveIntegerField()
    valid_from = models.DateTimeField()
    modified_by = models.CharField(max_length=MAX_LABEL_LENGTH)
    performed_by = models.CharField(max_length=MAX_LABEL_LENGTH)
    change_reason_code = models.CharField(max_length=40, choices=ChangeReason)
    change_commentary = models.TextField(blank=True)

    class Meta:
        abstract = True


class JobQuerySet(models.QuerySet["Job"]):
    def with_next_run(self) -> Self:
        """Annotate `next_run_at`, which is None for a job that will not fire."""
        bookmark = RecurrentTask.objects.filter(owner_kind=JOB, owner_id=OuterRef("pk"))
        return self.annotate(next_run_at=Subquery(bookmark.values("next_execution_time")))

    def followed(self) -> Self:
        """Those that may have followers. To be quick, it does not tell tenants apart."""
        return self.filter(name__in=FollowUp.objects.values("follows"))

    def visible_to(self, user: Any) -> Self:
        tenants = tenants_of(user)
        return self if tenants is None else self.filter(tenant__in=tenants)


def tenants_of(user: Any) -> list[int] | None:
    """Return the ids of the tenants that a user is confined to, or None for an operator, who sees all.

    Once there has been a tenant, an account that is in none sees nothing unless it holds `ALL_TENANTS`.
    A former member must hold it in person, since a group may have had it all the time that it was confined.
    """
    if user.is_superuser:
        return None
    if own := list(Tenant.objects.filter(members=user).values_list("id", flat=True)):
        return own
    if not user.has_perm(ALL_TENANTS):
        return [] if has_had_tenants() else None
    if Departure.objects.filter(account=str(user.pk)).exists():
        return None if ALL_TENANTS in getattr(user, "get_user_permissions", set)() else []
    return None


def has_had_tenants() -> bool:
    return Tenant.objects.exists() or Departure.objects.exists()


class _CurrentJobs(models.Manager["Job"]):
    def get_queryset(self) -> JobQuerySet:
        return JobQuerySet(self.model, using=self._db).filter(deleted_at=None)


CurrentJobs = _CurrentJobs.from_queryset(JobQuerySet)


class Job(Revision):
    """The current revision of a job, with counters that outlive its runs. A system job has no tenant."""

    uuid = models.UUIDField(unique=True, default=uuid4)
    tenant = models.ForeignKey(Tenant, models.PROTECT, null=True, blank=True, related_name="jobs")
    created_by = models.CharField(max_length=MAX_LABEL_LENGTH)
    created_at = models.DateTimeField(db_default=Now())
    deleted_at = models.DateTimeField(null=True, blank=True)
    run_count = models.BigIntegerField(db_default=0)
    total_duration = models.FloatField(db_default=0.0)
    last_run_at = models.DateTimeField(null=True, blank=True)
    last_success_at = models.DateTimeField(null=True, blank=True)
    last_status = models.CharField(max_length=10, db_default="", blank=True)
    last_duration = models.FloatField(null=True, blank=True)
    last_error = models.TextField(db_default="", blank=True)

    objects = CurrentJobs()
    with_deleted = JobQuerySet.as_manager()

    next_run_at: datetime | None  # From `with_next_run`.
    on_record = False  # Whether the row is known to be its current version. See `versions.ON_RECORD`.

    class Meta:
        constraints = [
            models.UniqueConstraint(
                name="one_job_per_name", fields=["tenant", "name"], condition=Q(deleted_at=None)
            ),
            models.UniqueConstraint(
                name="one_system_job_per_name", fields=["name"], condition=Q(deleted_at=None, tenant=None)
            ),
        ]
        indexes = [
            models.Index(name="belfry_job_name", fields=["name"]),
            models.Index(
                name="belfry_job_expecting", fields=["id"], condition=Q(expect_success_every__isnull=False)
            ),
            models.Index(name="belfry_job_failed", fields=["id"], condition=Q(last_status="failed")),
            models.Index(name="belfry_job_origin", fields=["origin"], condition=~Q(origin="")),
        ]
        permissions = [
            ("operate", "Can run, retry, cancel, pause and suspend"),
            ("write_privileged_steps", "Can write shell, SQL, command and generic agent steps"),
            ("use_control_api", "Can use the control API"),
            ("access_all_tenants", "Can access system jobs, tasks and every tenant"),
        ]

    def __str__(self) -> str:
        """Two tenants may use one name. Load many jobs with `select_related("tenant")` to show them."""
        return f"{self.name} ({self.tenant})" if self.tenant_id else self.name

    @property
    def average_duration(self) -> float | None:
        return self.total_duration / self.run_count if self.run_count else None


class FollowUp(models.Model):
    """What an `After` schedule says, indexed, so that a run which ends finds the jobs that follow it."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="+")
    follows = models.CharField(max_length=MAX_LABEL_LENGTH, help_text="The name of a job of the same tenant.")

    class Meta:
        default_permissions = ()
        indexes = [models.Index(name="belfry_followed_jobs", fields=["follows"])]

    def __str__(self) -> str:
        return f"{self.job} follows {self.follows}"


class JobVersionQuerySet(models.QuerySet["JobVersion"]):
    def as_of(self, moment: datetime) -> Self:
        """The versions that were current at the moment, those of jobs deleted since included."""
        return self.filter(Q(valid_to=None) | Q(valid_to__gt=moment), valid_from__lte=moment)


class JobVersion(Revision):
    """A revision as it was written. It was current from `valid_from` until just before `valid_to`."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="versions", db_index=False)
    valid_to = models.DateTimeField(null=True, blank=True, help_text="Empty while it is current.")

    objects = JobVersionQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(name="one_row_per_version", fields=["job", "version"]),
            models.UniqueConstraint(name="one_current_version", fields=["job"], condition=Q(valid_to=None)),
            models.CheckConstraint(name="version_has_a_period", condition=Q(valid_to__gt=F("valid_from"))),
        ]

    def __str__(self) -> str:
        return f"{self.name}, version {self.version}"
