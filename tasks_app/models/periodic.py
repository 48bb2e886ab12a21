"""What Belfry has to remember about django-celery-beat's rows, besides their bookmarks."""

from django.db import models

PERIODIC = "periodic"  # The kind of owner that a row is to its tasks.


class DeclaredRow(models.Model):
    """The name of a row that was stored from a Celery app's beat schedule, and that stops with its entry."""

    name = models.TextField(primary_key=True)
    app = models.TextField()
    was_switched_off = models.BooleanField(default=False)

    def __str__(self) -> str:
        return self.name
