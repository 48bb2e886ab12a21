"""Celery's chains, groups and chords, each as one thing."""

from django.db import models
from django.db.models.functions import Now

CANVAS = "canvas"  # The owner kind of its tasks, unless they have another owner, such as a batch.


class TaskCanvas(models.Model):
    """The row of a `Canvas`. How far it has got is read from its tasks, so no ending has to change it."""

    name = models.TextField(help_text="The type of its first call.")
    created_at = models.DateTimeField(db_default=Now())

    class Meta:
        default_permissions = ()  # Whoever may view the history of tasks may view these.
        verbose_name = "canvas"
        verbose_name_plural = "canvases"

    def __str__(self) -> str:
        return f"Canvas {self.name} #{self.pk}"


class CanvasPart(models.Model):
    """A call or a group of a canvas, whether it has been sent or not. It holds no arguments."""

    canvas = models.ForeignKey(TaskCanvas, models.CASCADE, related_name="parts", db_constraint=False)
    external_id = models.TextField(help_text="Its id in Celery.")
    type = models.TextField(null=True, blank=True, help_text="Empty for a group whose members are all noted.")
    follows = models.TextField(null=True, blank=True, help_text="The call or the chord that sends it.")
    chord = models.TextField(null=True, blank=True, help_text="The group whose body gets its result.")
    position = models.IntegerField(null=True, blank=True, help_text="Its place among the chord's results.")
    is_errback = models.BooleanField(db_default=False)
    went_to_broker = models.BooleanField(db_default=False)
    nested_header = models.TextField(null=True, blank=True, help_text="A group's ids, if some are groups.")

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(name="one_part_per_id", fields=["external_id", "canvas"])]

    def __str__(self) -> str:
        return self.external_id


class SharedSignatures(models.Model):
    """What many calls of a canvas would each carry, such as the rest of a chain or a chord's body.

    These rows hold all the arguments that a canvas has beside its tasks. Only a part that may yet run, or be
    retried, reads them, so they go when there is none.
    """

    canvas = models.ForeignKey(
        TaskCanvas, models.CASCADE, related_name="signatures", db_constraint=False, db_index=False
    )
    digest = models.TextField()
    content = models.TextField(help_text="As the serializer wrote it.")
    content_type = models.TextField()
    content_encoding = models.TextField()
    is_reserved = models.BooleanField(db_default=False, help_text="For a group that is still being sent.")

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(name="signatures_stored_once", fields=["canvas", "digest"])]

    def __str__(self) -> str:
        return self.digest
