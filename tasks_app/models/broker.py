"""The tables of `belfry://`. Stored tasks never pass through them."""

from django.db import models


class BrokerMessage(models.Model):
    """A command, a reply, an event, or a Celery call that is not stored as a task."""

    queue = models.TextField()
    priority = models.IntegerField()
    content = models.TextField(help_text="The whole message, as kombu's JSON.")
    deliveries = models.IntegerField(db_default=0)
    leased_until = models.DateTimeField(
        null=True, help_text="Its consumer renews this until it acknowledges."
    )
    expires_at = models.DateTimeField(null=True, help_text="Only for a message that is not persistent.")

    class Meta:
        default_permissions = ()
        indexes = [
            models.Index(name="belfry_message_order", fields=["queue", "-priority", "id"]),
            models.Index(
                name="belfry_message_expiry",
                fields=["expires_at"],
                condition=models.Q(expires_at__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.queue} #{self.pk}"


class BrokerBinding(models.Model):
    """Says that a queue gets the messages of an exchange."""

    exchange = models.TextField()
    routing_key = models.TextField()
    pattern = models.TextField(help_text="For a topic, the routing key as a regular expression.")
    queue = models.TextField()
    expires_at = models.DateTimeField(null=True, help_text="The consumer of a temporary queue renews this.")

    class Meta:
        default_permissions = ()
        constraints = [
            models.UniqueConstraint(name="belfry_binding_once", fields=["exchange", "routing_key", "queue"])
        ]

    def __str__(self) -> str:
        return f"{self.exchange} to {self.queue}"
