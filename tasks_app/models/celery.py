"""What Celery's calls need besides their tasks: results, chords and revocations."""

from django.db import models
from django.db.models.functions import Now


class CeleryResult(models.Model):
    """A state that no run holds, such as progress, a saved group, or the end of a call on the broker."""

    key = models.TextField(primary_key=True)
    state = models.TextField()
    meta = models.TextField(help_text="As the result serializer wrote it.")
    stored_at = models.DateTimeField(db_default=Now(), db_index=True)

    def __str__(self) -> str:
        return f"{self.key}: {self.state}"


class Chord(models.Model):
    """A chord whose body has not been sent yet."""

    group_id = models.TextField(primary_key=True)
    body = models.TextField(help_text="As the serializer wrote it.")
    content_type = models.TextField()
    content_encoding = models.TextField()
    queue = models.TextField()
    nested_header = models.JSONField(null=True, blank=True, help_text="The results, if some are groups.")
    size = models.IntegerField(null=True, blank=True, help_text="Known once the last member is being sent.")
    created_at = models.DateTimeField(db_default=Now())
    repaired_at = models.FloatField(
        null=True, blank=True, help_text="When a member was last retried. Belfry then sends the body itself."
    )
    has_failed = models.BooleanField(db_default=False, help_text="Its errbacks ran before it was repaired.")

    class Meta:
        indexes = [
            models.Index(
                name="belfry_chord_repaired",
                fields=["group_id"],
                condition=models.Q(repaired_at__isnull=False),
            )
        ]

    def __str__(self) -> str:
        return self.group_id


class ChordPart(models.Model):
    """The end of one of a chord's members."""

    group_id = models.TextField()
    member_id = models.TextField()
    position = models.IntegerField(null=True, blank=True)
    state = models.TextField()
    meta = models.TextField()
    stored_at = models.DateTimeField(db_default=Now())

    class Meta:
        constraints = [models.UniqueConstraint(name="one_part_per_member", fields=["group_id", "member_id"])]

    def __str__(self) -> str:
        return self.member_id


class Revocation(models.Model):
    """An id, or the value of a stamp, under which no call may start, such as a later link of a chain."""

    stamp = models.TextField(blank=True, help_text="Empty for an id.")
    value = models.TextField()
    revoked_at = models.DateTimeField(db_default=Now(), db_index=True)

    def __str__(self) -> str:
        return self.value
