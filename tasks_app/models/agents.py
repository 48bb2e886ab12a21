"""Where generic agents have got to."""

from django.db import models

from tasks_app.models.jobs import Job


class AgentCursor(models.Model):
    """The last row that an agent handled. It exists while the agent has matches that it has not reached."""

    key = models.CharField(max_length=64, unique=True, help_text="A digest of the job's id and the step.")
    job = models.ForeignKey(Job, models.CASCADE, null=True, blank=True, related_name="+")
    position = models.TextField(help_text="The row's primary key.")

    def __str__(self) -> str:
        return f"after {self.position}"
