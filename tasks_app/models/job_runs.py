"""The history of jobs: every run, and every stretch of slots that did not run."""

from collections.abc import Collection
from datetime import datetime
from typing import Self

from django.db import models
from django.db.models import Exists, F, OuterRef, Q
from django.db.models.functions import Now

from tasks_app.core.options import MAX_LABEL_LENGTH
from tasks_app.models.endings import PendingEnding
from tasks_app.models.fields import JSONTextField
from tasks_app.models.jobs import JOB, FollowUp, Job, JobVersion
from tasks_app.models.loading import LoadedInBulk
from tasks_app.models.runs import TaskRun
from tasks_app.models.tasks import HAS_KEEP, FutureTask, WorkerTask

UNFINISHED = Q(finished_at=None)
SCHEDULED = Q(trigger="schedule")
FIRST_OF_A_BACKFILL = Q(backfill_id=F("id"))
# These are made without their job's lock, so one may still wait although the job has room.
UNATTENDED = Q(status="due", trigger__in=["autorun", "follow-up"])

# The exit codes of a run whose step gave none.
CUT_OFF, COULD_NOT_RUN = 254, 255


class JobRunQuerySet(models.QuerySet["JobRun"]):
    def unfinished(self) -> Self:
        return self.filter(UNFINISHED)

    def waiting(self) -> Self:
        return self.unfinished().filter(status=JobRun.Status.DUE)

    def backfills(self) -> Self:
        """The first run of each, whose id it has."""
        return self.filter(FIRST_OF_A_BACKFILL)

    def under_way(self) -> Self:
        return self.unfinished().filter(status=JobRun.Status.RUNNING)

    def scheduled(self) -> Self:
        """The slots that the schedule fired or skipped, each of them once. Other runs may repeat a slot."""
        return self.filter(SCHEDULED, slot__isnull=False)

    def requested(self, slots: Collection[datetime | None] = (None,)) -> Self:
        """Runs that were asked for and have yet to start. Each stands for any later request too."""
        for_slots = Q(slot__in=[*filter(None, slots)]) | (Q(slot=None) if None in slots else Q())
        return self.waiting().filter(for_slots, was_resumed=False)

    def followed(self) -> Self:
        """Those whose jobs may have followers, with their jobs. It does not tell tenants apart."""
        names = FollowUp.objects.values("follows")
        return self.filter(job__name__in=names, job__deleted_at=None).select_related("job")

    def abandoned(self) -> Self:
        """Runs that are under way, yet have neither a task nor its ending."""
        owned = Q(owner_kind=JOB, owner_id=OuterRef("pk"))
        due, later = WorkerTask.objects.filter(owned), FutureTask.objects.filter(owned)
        ended = PendingEnding.objects.filter(recipient=JOB, owner_id=OuterRef("pk"))
        return self.under_way().filter(~Exists(due), ~Exists(later), ~Exists(ended))

    def with_progress(self) -> Self:
        """Annotate `has_begun`, which is false while the first step still waits for a worker."""
        at_work = WorkerTask.objects.filter(owner_kind=JOB, owner_id=OuterRef("pk"), lock_token__isnull=False)
        on_record = TaskRun.objects.filter(owner_kind=JOB, owner_id=OuterRef("pk"))
        return self.annotate(has_begun=Exists(at_work) | Exists(on_record))


class JobRun(LoadedInBulk):
    class Status(models.TextChoices):
        DUE = "due"  # Held back by an earlier run of the job.
        RUNNING = "running"
        SUCCEEDED = "succeeded"
        FAILED = "failed"
        CANCELLED = "cancelled"
        SKIPPED = "skipped"

    class Trigger(models.TextChoices):
        SCHEDULE = "schedule"
        MANUAL = "manual"
        AUTORUN = "autorun"
        FOLLOW_UP = "follow-up"
        BACKFILL = "backfill"

    class SkipReason(models.TextChoices):
        MISSED = "missed", "No scheduler was running"
        OVERLAP = "overlap", "An earlier run was still going"
        SUSPENDED = "suspended", "The scheduler was suspended"
        INACTIVE = "inactive", "The job was inactive"
        HOLIDAY = "holiday", "It was a holiday"
        ERROR = "error", "An error kept the job from firing"
        UNMET = "unmet", "A job that it follows did not end as asked"
        DELETED = "deleted", "The job was deleted"

    job = models.ForeignKey(Job, models.CASCADE, related_name="runs", db_index=False)
    version = models.PositiveIntegerField()
    status = models.CharField(max_length=10, choices=Status)
    trigger = models.CharField(max_length=10, choices=Trigger, db_default=Trigger.SCHEDULE.value)
    triggered_by = models.CharField(max_length=MAX_LABEL_LENGTH, db_default="", blank=True)
    triggered_at = models.DateTimeField(db_default=Now(), db_index=True)
    slot = models.DateTimeField(null=True, blank=True, help_text="For a skipped stretch, its first slot.")
    slot_zone = models.TextField(null=True, blank=True, help_text="If the slot is another job's.")
    backfill_id = models.BigIntegerField(null=True, blank=True, help_text="The backfill's first run.")
    params = JSONTextField(null=True, blank=True, help_text="Every parameter's value, masked.")
    given_params = JSONTextField(null=True, blank=True, help_text="Those that were chosen for it.")
    last_slot = models.DateTimeField(null=True, blank=True)
    slot_count = models.BigIntegerField(db_default=1)
    skip_reason = models.CharField(max_length=10, choices=SkipReason, db_default="", blank=True)
    skip_detail = models.TextField(
        db_default="", blank=True, help_text="What became of a job that it follows."
    )
    step = models.IntegerField(db_default=0, help_text="The step that it is at or ended at, counted from 0.")
    awaited_batch = models.BigIntegerField(null=True, blank=True, help_text="That step has run, and waits.")
    admitted_at = models.DateTimeField(null=True, blank=True, help_text="If it was held back or resumed.")
    started_at = models.DateTimeField(null=True, blank=True, help_text="Known once the first step has ended.")
    finished_at = models.DateTimeField(null=True, blank=True)
    duration = models.FloatField(null=True, blank=True, help_text="The seconds that its steps took.")
    exit_code = models.IntegerField(null=True, blank=True)
    error = models.TextField(db_default="", blank=True)
    cancel_requested = models.BooleanField(db_default=False)
    was_resumed = models.BooleanField(db_default=False)
    follows_request = models.BooleanField(
        db_default=False, help_text="It follows a resume or a run for a slot."
    )
    overrun_reported = models.BooleanField(db_default=False)
    unreported_slots = models.BigIntegerField(
        null=True, blank=True, help_text="Missed, and no alert has said so."
    )
    counted_duration = models.FloatField(null=True, blank=True, help_text="Its share of the job's counters.")
    keep_until = models.DateTimeField(null=True, blank=True, help_text="From `keep` or `keep_failed`.")
    emptied_at = models.DateTimeField(null=True, blank=True, help_text="Only its outcome is left.")

    objects = JobRunQuerySet.as_manager()

    has_begun: bool  # From `with_progress`.

    class Meta:
        constraints = [
            models.UniqueConstraint(name="one_run_per_slot", fields=["job", "slot"], condition=SCHEDULED),
            models.CheckConstraint(
                name="run_is_over_when_it_has_an_end",
                condition=Q(status__in=["due", "running"]) & UNFINISHED
                | ~Q(status__in=["due", "running"]) & ~UNFINISHED,
            ),
        ]
        indexes = [
            models.Index(name="belfry_runs_of_job", fields=["job", "-id"]),
            models.Index(name="belfry_runs_in_line", fields=["job", "status", "id"], condition=UNFINISHED),
            models.Index(
                name="belfry_runs_unreported", fields=["id"], condition=Q(unreported_slots__isnull=False)
            ),
            models.Index(name="belfry_runs_for_slot", fields=["job", "slot"], condition=~SCHEDULED),
            models.Index(
                name="belfry_skipped_stretches",
                fields=["job", "last_slot"],
                condition=Q(last_slot__isnull=False),
            ),
            models.Index(name="belfry_backfills", fields=["id"], condition=FIRST_OF_A_BACKFILL),
            models.Index(name="belfry_runs_unattended", fields=["job"], condition=UNATTENDED),
            models.Index(name="belfry_job_run_keep", fields=["keep_until", "id"], condition=HAS_KEEP),
            models.Index(
                name="belfry_runs_of_backfill", fields=["backfill_id"], condition=Q(backfill_id__isnull=False)
            ),
        ]

    def __str__(self) -> str:
        return f"{self.job} #{self.pk}"

    @property
    def why_skipped(self) -> str:
        return self.skip_detail or self.get_skip_reason_display()

    @property
    def definition(self) -> JobVersion:
        """The version that it runs, whatever has become of the job since."""
        return JobVersion.objects.get(job=self.job_id, version=self.version)

    @property
    def step_runs(self) -> models.QuerySet[TaskRun]:
        """Every finished attempt at its steps, in order. `owner_step` says which step."""
        return TaskRun.objects.filter(owner_kind=JOB, owner_id=self.pk).order_by("id")


class OpenSlot(models.Model):
    """A slot for which a job waits until all that it follows have ended. See `jobs.following.open_slots`."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="open_slots", db_index=False)
    slot = models.DateTimeField()
    slot_zone = models.TextField()
    has_news = models.BooleanField(db_default=True, help_text="Something has happened since its last review.")
    noted_at = models.DateTimeField(db_default=Now())

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(name="belfry_open_slots", fields=["job", "slot"]),
            models.Index(name="belfry_open_slot_news", fields=["job"], condition=Q(has_news=True)),
        ]

    def __str__(self) -> str:
        return f"An open slot of job {self.job_id}"


class Ping(models.Model):
    """A request that an outside monitor has yet to get. See `jobs.monitoring.pings`."""

    job_id = models.BigIntegerField(db_index=True)
    url = models.TextField()
    created_at = models.DateTimeField(db_default=Now())
    tried_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"A ping of job {self.job_id}"
