from django.db import migrations, models

from tasks_app.migrations._shared import altering
from tasks_app.models.fields import JSONTextField


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0009_broker")]
    operations = [
        migrations.CreateModel(
            "Checkpoint",
            [
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "task_id", "name", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("task_id", models.BigIntegerField()),
                (
                    "name",
                    models.TextField(
                        help_text="It tells a task's own checkpoint from the cursors of its loops."
                    ),
                ),
                ("value", models.TextField(blank=True, help_text="As JSON.", null=True)),
            ],
            options={"default_permissions": ()},
        ),
        *altering(
            ["futuretask"],
            [
                migrations.AddField(
                    "futuretask",
                    "progress",
                    JSONTextField(blank=True, help_text="How much is done, and of how much.", null=True),
                )
            ],
        ),
    ]
