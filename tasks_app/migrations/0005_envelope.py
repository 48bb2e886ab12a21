from django.db import migrations, models

import tasks_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("tasks_app", "0004_recipients"),
    ]

    operations = [
        migrations.AddField(
            model_name="futuretask",
            name="external_id",
            field=models.TextField(blank=True, help_text="Its id elsewhere, such as in Celery.", null=True),
        ),
        migrations.AddField(
            model_name="futuretask",
            name="headers",
            field=tasks_app.models.fields.JSONTextField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="taskrun",
            name="external_id",
            field=models.TextField(blank=True, help_text="Its id elsewhere, such as in Celery.", null=True),
        ),
        migrations.AddField(
            model_name="taskrun",
            name="headers",
            field=tasks_app.models.fields.JSONTextField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="workertask",
            name="external_id",
            field=models.TextField(blank=True, help_text="Its id elsewhere, such as in Celery.", null=True),
        ),
        migrations.AddField(
            model_name="workertask",
            name="headers",
            field=tasks_app.models.fields.JSONTextField(blank=True, null=True),
        ),
        migrations.AddIndex(
            model_name="futuretask",
            index=models.Index(
                condition=models.Q(("external_id__isnull", False)),
                fields=["external_id"],
                name="belfry_future_external_id",
            ),
        ),
        migrations.AddIndex(
            model_name="taskrun",
            index=models.Index(
                condition=models.Q(("external_id__isnull", False)),
                fields=["external_id"],
                name="belfry_run_external_id",
            ),
        ),
        migrations.AddIndex(
            model_name="workertask",
            index=models.Index(
                condition=models.Q(("external_id__isnull", False)),
                fields=["external_id"],
                name="belfry_task_external_id",
            ),
        ),
    ]
