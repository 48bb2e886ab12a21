"""The action log. It refers to nothing by key, so an entry outlives both its account and its subject."""

from django.db import models
from django.db.models.functions import Now


class LoggedAction(models.Model):
    time = models.DateTimeField(db_default=Now(), db_index=True)
    account = models.TextField()
    kind = models.TextField(help_text="What the subject is, such as a job or a user.")
    subject = models.TextField()
    message = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}"
