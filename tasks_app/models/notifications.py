"""What people are told about failures: the admin's inbox, which is also the outbox for mail."""

from datetime import datetime
from functools import cached_property
from typing import Self

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now
from django.urls import reverse

from tasks_app import conf
from tasks_app.core import masking
from tasks_app.models.fields import JSONTextField
from tasks_app.models.jobs import Tenant
from tasks_app.models.runs import TaskRun

UNSENT = Q(delivery__in=["held", "pending"])


class NotificationQuerySet(models.QuerySet["Notification"]):
    def unsent(self) -> Self:
        return self.filter(UNSENT)

    def due(self, now: datetime) -> Self:
        return self.unsent().filter(send_after__lte=now)

    def unread(self) -> Self:
        return self.filter(read_at=None)

    def unread_by_operators(self) -> Self:
        return self.filter(Q(read_at=None) | Q(read_by_member=True))


class Notification(models.Model):
    class Kind(models.TextChoices):
        FAILURE = "failure"
        WARNING = "warning"
        DIGEST = "digest"
        RECOVERY = "recovery"

    class Delivery(models.TextChoices):
        HELD = "held", "Held until the hour is over"
        PENDING = "pending", "Waiting to be mailed"
        SENT = "sent", "Mailed"
        PARTLY_SENT = "partly", "Mailed to some"
        REFUSED = "refused", "Refused"
        NOT_MAILED = "not_mailed", "Not mailed"

    kind = models.CharField(max_length=10, choices=Kind)
    subject_key = models.TextField(help_text="What it is about, such as job:12.")
    tenant = models.ForeignKey(Tenant, models.SET_NULL, null=True, blank=True, related_name="notifications")
    title = models.TextField()
    body = models.TextField()
    count = models.BigIntegerField(default=1, help_text="The alerts that a digest stands for.")
    facts = JSONTextField(default=dict, blank=True, help_text="The values of the mail's placeholders.")
    run_model = models.CharField(max_length=100, blank=True)
    run_id = models.CharField(max_length=100, blank=True)
    created_at = models.DateTimeField(db_default=Now(), db_index=True)
    read_at = models.DateTimeField(null=True, blank=True)
    read_by_member = models.BooleanField(null=True, blank=True, help_text="And by no operator so far.")
    extra_recipients = JSONTextField(default=list, blank=True)
    addressed = models.BooleanField(db_default=False, help_text="Its recipients have been decided.")
    delivery = models.CharField(max_length=10, choices=Delivery, default=Delivery.PENDING)
    send_after = models.DateTimeField(db_default=Now())
    sent_at = models.DateTimeField(null=True, blank=True)
    delivery_error = models.TextField(blank=True)

    objects = NotificationQuerySet.as_manager()

    class Meta:
        indexes = [
            models.Index(name="belfry_unsent", fields=["send_after"], condition=UNSENT),
            models.Index(name="belfry_notification_subject", fields=["subject_key", "delivery"]),
            models.Index(name="belfry_notification_run", fields=["run_id"]),
        ]

    def __str__(self) -> str:
        return self.title

    @property
    def masked_body(self) -> str:
        return self.masked(self.body)

    def masked(self, text: str) -> str:
        """The first release stored a body and facts with the secrets that their task got by position."""
        return masking.masked_repeats(text, self._arguments)

    @cached_property
    def _arguments(self) -> str:
        is_of_a_task = self.run_model == "taskrun" and self.run_id.isdecimal()
        run = TaskRun.objects.filter(pk=int(self.run_id)).first() if is_of_a_task else None
        return masking.arguments_json(run.type, run.data) if run else ""

    @property
    def link(self) -> str:
        """The path of the run's page, or nothing if the project has no admin."""
        try:
            return reverse(f"admin:tasks_app_{self.run_model}_change", args=[self.run_id])
        except Exception:  # A worker may have no URLconf, or be unable to import it.
            return ""

    @property
    def url(self) -> str:
        return self.link and conf.BASE_URL.value.rstrip("/") + self.link


class RecipientQuerySet(models.QuerySet["Recipient"]):
    def waiting(self) -> Self:
        return self.filter(delivery=Notification.Delivery.PENDING)


class Recipient(models.Model):
    """A mail address or the name of an alert URL. It is pending, sent or refused, whatever the others are."""

    notification = models.ForeignKey(Notification, models.CASCADE, related_name="recipients")
    address = models.TextField()
    delivery = models.CharField(
        max_length=10, choices=Notification.Delivery, default=Notification.Delivery.PENDING
    )
    send_after = models.DateTimeField()
    error = models.TextField(blank=True)

    objects = RecipientQuerySet.as_manager()

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(
                name="belfry_recipient_waiting", fields=["send_after"], condition=Q(delivery="pending")
            )
        ]

    def __str__(self) -> str:
        return self.address


class AlertCounter(models.Model):
    """What was said lately about one subject, or to one address. Whoever says more locks it first."""

    subject_key = models.TextField(primary_key=True)
    scope = models.TextField(help_text="As much of the subject as a task shows without a look-up.")
    failing = models.BooleanField(default=False)
    hour_ends_at = models.DateTimeField()
    alerts = models.IntegerField(default=0, help_text="Those of this hour that were sent one by one.")
    digest_sent_early = models.BooleanField(default=False)

    class Meta:
        db_table = "tasks_app_alerttally"  # Processes of the release before read it during an upgrade.
        indexes = [models.Index(name="belfry_failing", fields=["scope"], condition=Q(failing=True))]

    def __str__(self) -> str:
        return self.subject_key
