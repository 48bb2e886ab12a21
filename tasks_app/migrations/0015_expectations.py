from typing import Any

import django.db.models.functions.datetime
from django.db import migrations, models

import tasks_app.models.fields


def note_last_successes(apps: Any, schema_editor: Any) -> None:
    runs = apps.get_model("tasks_app", "JobRun").objects.filter(job=models.OuterRef("pk"), status="succeeded")
    latest = models.Subquery(runs.order_by("-id").values("finished_at")[:1])
    apps.get_model("tasks_app", "Job")._base_manager.filter(run_count__gt=0).update(last_success_at=latest)


class Migration(migrations.Migration):
    dependencies = [
        ("tasks_app", "0014_admin_actions"),
    ]

    operations = [
        migrations.CreateModel(
            name="Ping",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("job_id", models.BigIntegerField(db_index=True)),
                ("url", models.TextField()),
                ("created_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("tried_at", models.DateTimeField(blank=True, null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="job",
            name="expect_success_every",
            field=models.FloatField(blank=True, help_text="In seconds.", null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="last_success_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="ping_urls",
            field=tasks_app.models.fields.JSONTextField(
                blank=True, help_text="By event.", null=True, verbose_name="ping URLs"
            ),
        ),
        migrations.AddField(
            model_name="jobrun",
            name="unreported_slots",
            field=models.BigIntegerField(
                blank=True, help_text="Missed, and no alert has said so.", null=True
            ),
        ),
        migrations.AddField(
            model_name="jobversion",
            name="expect_success_every",
            field=models.FloatField(blank=True, help_text="In seconds.", null=True),
        ),
        migrations.AddField(
            model_name="jobversion",
            name="ping_urls",
            field=tasks_app.models.fields.JSONTextField(
                blank=True, help_text="By event.", null=True, verbose_name="ping URLs"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("expect_success_every__isnull", False)),
                fields=["id"],
                name="belfry_job_expecting",
            ),
        ),
        migrations.AddIndex(
            model_name="jobrun",
            index=models.Index(
                condition=models.Q(("unreported_slots__isnull", False)),
                fields=["id"],
                name="belfry_runs_unreported",
            ),
        ),
        migrations.AddIndex(
            model_name="jobrun",
            index=models.Index(
                condition=models.Q(("backfill_id", models.F("id"))), fields=["id"], name="belfry_backfills"
            ),
        ),
        migrations.RunPython(note_last_successes, migrations.RunPython.noop),
    ]
