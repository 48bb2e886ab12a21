from django.db import migrations, models

import tasks_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("tasks_app", "0012_calendar"),
    ]

    operations = [
        migrations.CreateModel(
            name="StatisticsCursor",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("last_run_id", models.BigIntegerField(default=0)),
                (
                    "last_minute",
                    models.JSONField(default=list, help_text="Rows of second, queue, status and count."),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="taskrun",
            name="due_at",
            field=models.DateTimeField(blank=True, help_text="When it began to wait.", null=True),
        ),
        migrations.AddField(
            model_name="taskrun",
            name="log",
            field=models.TextField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="taskrun",
            name="progress",
            field=tasks_app.models.fields.JSONTextField(
                blank=True, help_text="How much is done, and of how much.", null=True
            ),
        ),
        migrations.AddField(
            model_name="workertask",
            name="log",
            field=models.TextField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="workertask",
            name="progress",
            field=tasks_app.models.fields.JSONTextField(
                blank=True, help_text="How much is done, and of how much.", null=True
            ),
        ),
        migrations.CreateModel(
            name="TypeStatistics",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "width",
                    models.IntegerField(help_text="The stretch's length in seconds, or 0 for all time."),
                ),
                ("start", models.BigIntegerField(help_text="In seconds since the epoch, or 0 for all time.")),
                ("type", models.CharField(max_length=200)),
                ("numbers", models.TextField(help_text="As JSON.")),
            ],
            options={
                "default_permissions": (),
                "constraints": [
                    models.UniqueConstraint(
                        fields=("width", "start", "type"), name="one_row_per_type_and_stretch"
                    )
                ],
            },
        ),
    ]
