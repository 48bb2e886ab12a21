"""What Belfry has to remember about django-celery-beat's rows, besides their bookmarks."""

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import models

PERIODIC = "periodic"  # The kind of owner that a row is to its tasks.

# A system check would come too late: whatever imports that app's models fails first, with a riddle.
if not apps.is_installed("django_celery_beat"):
    raise ImproperlyConfigured(
        "(belfry.E001) Belfry's scheduler builds on django_celery_beat, which is not installed. "
        "Add 'django_celery_beat' to INSTALLED_APPS, and migrate."
    )


class DeclaredRow(models.Model):
    """The name of a row that was stored from a Celery app's beat schedule, and that stops with its entry."""

    name = models.TextField(primary_key=True)
    app = models.TextField()
    was_switched_off = models.BooleanField(default=False)

    def __str__(self) -> str:
        return self.name
