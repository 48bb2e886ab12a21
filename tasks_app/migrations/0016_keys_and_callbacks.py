from django.db import migrations, models

from tasks_app.migrations._shared import altering
from tasks_app.models.fields import JSONTextField


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0015_keep")]
    operations = altering(
        ["workflowrun", "taskbatch"],
        [
            migrations.AddField(
                "workflowrun",
                "given_key",
                models.TextField(blank=True, help_text="Masked, and null if it is encrypted.", null=True),
            ),
            migrations.AddField(
                "taskbatch",
                "enqueued_callbacks",
                JSONTextField(blank=True, help_text="The type and the id of each.", null=True),
            ),
        ],
    )
