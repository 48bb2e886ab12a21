"""Follow-ups, backfills, spread, holidays and exemptions. Only a schedule's own slots stay unique."""

import django.db.models.deletion
from django.db import migrations, models

import tasks_app.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("tasks_app", "0011_batches_and_undo"),
    ]

    operations = [
        migrations.CreateModel(
            name="FollowUp",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "follows",
                    models.CharField(help_text="The name of a job of the same tenant.", max_length=200),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.RemoveConstraint(
            model_name="jobrun",
            name="one_run_per_slot",
        ),
        migrations.AddField(
            model_name="job",
            name="spread",
            field=models.FloatField(
                blank=True, help_text="Up to so many seconds from slot to start.", null=True
            ),
        ),
        migrations.AddField(
            model_name="jobrun",
            name="backfill_id",
            field=models.BigIntegerField(blank=True, help_text="The backfill's first run.", null=True),
        ),
        migrations.AddField(
            model_name="jobrun",
            name="slot_zone",
            field=models.TextField(blank=True, help_text="If the slot is another job's.", null=True),
        ),
        migrations.AddField(
            model_name="jobversion",
            name="spread",
            field=models.FloatField(
                blank=True, help_text="Up to so many seconds from slot to start.", null=True
            ),
        ),
        migrations.AddField(
            model_name="recurrenttask",
            name="holiday_check_time",
            field=models.DateTimeField(
                blank=True, help_text="When a slot may next be skipped for a holiday.", null=True
            ),
        ),
        migrations.AddField(
            model_name="suspension",
            name="exempt_jobs",
            field=tasks_app.models.fields.JSONTextField(
                blank=True, help_text="The ids of jobs that fire all the same.", null=True
            ),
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
                    ("inactive", "The job was switched off while the run waited"),
                    ("holiday", "It was a holiday"),
                    ("error", "An error kept the job from firing"),
                ],
                db_default="",
                max_length=10,
            ),
        ),
        migrations.AlterField(
            model_name="jobrun",
            name="trigger",
            field=models.CharField(
                choices=[
                    ("schedule", "Schedule"),
                    ("manual", "Manual"),
                    ("autorun", "Autorun"),
                    ("follow-up", "Follow Up"),
                    ("backfill", "Backfill"),
                ],
                db_default="schedule",
                max_length=10,
            ),
        ),
        migrations.AddIndex(
            model_name="jobrun",
            index=models.Index(
                condition=models.Q(("status", "due"), ("trigger__in", ["autorun", "follow-up"])),
                fields=["job"],
                name="belfry_runs_unattended",
            ),
        ),
        migrations.AddIndex(
            model_name="jobrun",
            index=models.Index(
                condition=models.Q(("backfill_id__isnull", False)),
                fields=["backfill_id"],
                name="belfry_runs_of_backfill",
            ),
        ),
        migrations.AddIndex(
            model_name="recurrenttask",
            index=models.Index(
                condition=models.Q(("holiday_check_time__isnull", False)),
                fields=["holiday_check_time"],
                name="belfry_holiday_checks",
            ),
        ),
        migrations.AddConstraint(
            model_name="jobrun",
            constraint=models.UniqueConstraint(
                condition=models.Q(("trigger", "schedule")), fields=("job", "slot"), name="one_run_per_slot"
            ),
        ),
        migrations.AddField(
            model_name="followup",
            name="job",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="+", to="tasks_app.job"
            ),
        ),
        migrations.AddIndex(
            model_name="followup",
            index=models.Index(fields=["follows"], name="belfry_followed_jobs"),
        ),
    ]
