"""What people have done."""

from django.db import models
from django.db.models.functions import Now

from tasks_app.models.fields import JSONTextField


class LoggedAction(models.Model):
    """An entry in the action log. It refers to nothing by key, so it outlives its account and its subject."""

    time = models.DateTimeField(db_default=Now(), db_index=True)
    account = models.TextField()
    kind = models.TextField(help_text="What the subject is, such as a job or a user.")
    subject = models.TextField()
    message = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}"


class Submission(models.Model):
    """A form that was sent, and its answer. See `admin.once`."""

    key = models.CharField(primary_key=True, max_length=64)
    created_at = models.DateTimeField(db_default=Now(), db_index=True)
    location = models.TextField(blank=True, help_text="Empty until it is answered.")
    messages = JSONTextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.key
