import django.db.models.functions.datetime
from django.db import migrations, models

import tasks_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("tasks_app", "0010_idempotency_keys"),
    ]

    operations = [
        migrations.CreateModel(
            name="TaskBatch",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="running",
                        max_length=10,
                    ),
                ),
                (
                    "is_map",
                    models.BooleanField(
                        default=False, help_text="Its members are numbered, and their results kept."
                    ),
                ),
                ("is_cancelled", models.BooleanField(default=False)),
                (
                    "on_finish",
                    models.TextField(
                        blank=True, help_text="A task as JSON, until it is enqueued.", null=True
                    ),
                ),
                (
                    "on_success",
                    models.TextField(
                        blank=True, help_text="A task as JSON, until it is enqueued.", null=True
                    ),
                ),
                ("created_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("finished_at", models.DateTimeField(blank=True, db_index=True, null=True)),
            ],
            options={
                "verbose_name": "batch",
                "verbose_name_plural": "batches",
            },
        ),
        migrations.AddField(
            model_name="workflowrun",
            name="undo",
            field=tasks_app.models.fields.JSONTextField(
                blank=True, help_text="The tasks that would undo its steps.", null=True
            ),
        ),
    ]
