"""What Belfry has to remember about Celery's schedules, besides their bookmarks."""

from django.db import models

PERIODIC = "periodic"  # The kind of owner that a row of django-celery-beat is to its tasks.
ENTRY = "beat_entry"  # The same for an entry of the beat schedule that no row holds.


class DeclaredRow(models.Model):
    """The name of an entry in a Celery app's beat schedule. Its row or its bookmark stops with it."""

    name = models.TextField(primary_key=True)
    app = models.TextField()
    was_switched_off = models.BooleanField(default=False)

    def __str__(self) -> str:
        return self.name
