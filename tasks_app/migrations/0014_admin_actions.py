import django.db.models.functions.datetime
from django.db import migrations, models

import tasks_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("tasks_app", "0013_statistics"),
    ]

    operations = [
        migrations.CreateModel(
            name="Submission",
            fields=[
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                (
                    "created_at",
                    models.DateTimeField(db_default=django.db.models.functions.datetime.Now(), db_index=True),
                ),
                ("location", models.TextField(blank=True, help_text="Empty until it is answered.")),
                ("messages", tasks_app.models.fields.JSONTextField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="taskrun",
            name="dismissed_at",
            field=models.DateTimeField(blank=True, help_text="Its failure needs nothing more.", null=True),
        ),
        migrations.AlterField(
            model_name="jobrun",
            name="skip_reason",
            field=models.CharField(
                blank=True,
                choices=[
                    ("missed", "No scheduler was running"),
                    ("overlap", "An earlier run was still going"),
                    ("suspended", "The scheduler was suspended"),
                    ("inactive", "The job was inactive"),
                    ("holiday", "It was a holiday"),
                    ("error", "An error kept the job from firing"),
                ],
                db_default="",
                max_length=10,
            ),
        ),
        migrations.AddIndex(
            model_name="taskrun",
            index=models.Index(
                condition=models.Q(
                    ("dismissed_at", None),
                    ("final", True),
                    ("owner_step", None),
                    ("retried_as", None),
                    ("status__in", ["failed", "lost", "timed_out"]),
                ),
                fields=["finished_at", "id", "type"],
                name="belfry_run_open_failures",
            ),
        ),
    ]
