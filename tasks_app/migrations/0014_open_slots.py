from django.db import migrations, models
from django.db.models.functions import Now

from tasks_app.migrations._shared import altering, serial_id

SKIP_REASONS = [
    ("missed", "No scheduler was running"),
    ("overlap", "An earlier run was still going"),
    ("suspended", "The scheduler was suspended"),
    ("inactive", "The job was inactive"),
    ("holiday", "It was a holiday"),
    ("error", "An error kept the job from firing"),
    ("unmet", "A job that it follows did not end as asked"),
    ("deleted", "The job was deleted"),
]


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0013_rate_origins")]
    operations = altering(
        ["job", "jobrun"],
        [
            migrations.CreateModel(
                "OpenSlot",
                [
                    serial_id(),
                    ("slot", models.DateTimeField()),
                    ("slot_zone", models.TextField()),
                    (
                        "has_news",
                        models.BooleanField(
                            db_default=True, help_text="Something has happened since its last review."
                        ),
                    ),
                    ("noted_at", models.DateTimeField(db_default=Now())),
                    (
                        "job",
                        models.ForeignKey(
                            "tasks_app.job", models.CASCADE, related_name="open_slots", db_index=False
                        ),
                    ),
                ],
                options={
                    "default_permissions": (),
                    "indexes": [
                        models.Index(name="belfry_open_slots", fields=["job", "slot"]),
                        models.Index(
                            name="belfry_open_slot_news", fields=["job"], condition=models.Q(has_news=True)
                        ),
                    ],
                },
            ),
            migrations.AddField(
                "jobrun",
                "skip_detail",
                models.TextField(
                    blank=True, db_default="", help_text="What became of a job that it follows."
                ),
            ),
            migrations.AlterField(
                "jobrun",
                "skip_reason",
                models.CharField(blank=True, choices=SKIP_REASONS, db_default="", max_length=10),
            ),
            migrations.AddIndex(
                "jobrun",
                models.Index(
                    name="belfry_runs_for_slot",
                    fields=["job", "slot"],
                    condition=~models.Q(trigger="schedule"),
                ),
            ),
            migrations.AddIndex(
                "jobrun",
                models.Index(
                    name="belfry_skipped_stretches",
                    fields=["job", "last_slot"],
                    condition=models.Q(last_slot__isnull=False),
                ),
            ),
        ],
    )
