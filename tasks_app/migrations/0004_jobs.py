"""The tables of jobs, workflows, alerts and the admin. Tasks can be enqueued meanwhile."""

import json
from typing import Any

from django.db import migrations, models
from django.db.models.functions import Now

from tasks_app.migrations._shared import altering, on_postgresql, serial_id
from tasks_app.models.fields import JSONTextField

IN_USE = [
    "job",
    "jobrun",
    "jobversion",
    "stepending",
    "recurrenttask",
    "suspension",
    "workflowrun",
    "notification",
]
NO_OVERLAP = """ALTER TABLE tasks_app_jobversion DROP CONSTRAINT versions_do_not_overlap,
                ADD CONSTRAINT versions_do_not_overlap EXCLUDE USING gist ({} WITH &&)"""
RANGES = "int8range(job_id, job_id, '[]') WITH &&, tstzrange(valid_from, valid_to)"
# The same rule in a third of the time: a version is a box, from its first microsecond to its last.
BOX = """box(
    point(job_id, round(date_part('epoch', valid_from - timestamptz 'epoch') * 1e6)),
    point(job_id + 0.5, coalesce(round(date_part('epoch', valid_to - timestamptz 'epoch') * 1e6) - 1, 1e18))
)"""
DELIVERY = [
    ("held", "Held until the hour is over"),
    ("pending", "Waiting to be mailed"),
    ("sent", "Mailed"),
    ("partly", "Mailed to some"),
    ("refused", "Refused"),
    ("not_mailed", "Not mailed"),
]

# For a worker of the first release that ends a step while the job is held, as only PostgreSQL allows.
# With no table it would record the step as failed. It takes this view's refusal for an outage, and tries
# again until the job is free.
REFUSING_VIEW = """
    CREATE VIEW tasks_app_stepending (run_id, status, started_at, duration, exit_code, error)
    AS SELECT 0::bigint, ''::text, now(), 0::float8, 0, ''::text WHERE false
"""


def carry_over_endings(apps: Any, schema_editor: Any) -> None:
    alias = schema_editor.connection.alias
    for old in apps.get_model("tasks_app", "StepEnding").objects.using(alias).order_by("run_id"):
        records = apps.get_model("tasks_app", "TaskRun").objects.using(alias)
        record = records.filter(owner_kind="job", owner_id=old.run_id).order_by("id").last()
        task = {
            "id": record.task_id if record else -old.run_id,
            "type": record.type if record else "",
            "data": "{}",
            "stored_options": "{}",
            "owner_kind": "job",
            "owner_id": old.run_id,
            "exit_code": old.exit_code,
            "cancelled": False,
            **dict.fromkeys(("name", "owner_step", "limit_key", "unknown_since")),
            "attempt": 1,
            "attempts": 1,
            "crashes": 0,
            "token": 0,
        }
        outcome = {
            "task": task,
            "status": old.status,
            "error": old.error,
            "started": old.started_at and old.started_at.timestamp(),
            "duration": old.duration,
            "run_id": record and record.pk,
        }
        apps.get_model("tasks_app", "PendingEnding").objects.using(alias).create(
            recipient="job", owner_id=old.run_id, task_id=task["id"], outcome=json.dumps(outcome)
        )


def note_last_successes(apps: Any, schema_editor: Any) -> None:
    runs = apps.get_model("tasks_app", "JobRun").objects.filter(job=models.OuterRef("pk"), status="succeeded")
    latest = models.Subquery(runs.order_by("-id").values("finished_at")[:1])
    jobs = apps.get_model("tasks_app", "Job")._base_manager.using(schema_editor.connection.alias)
    jobs.filter(run_count__gt=0).update(last_success_at=latest)


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0003_tasks")]
    operations = altering(
        IN_USE,
        [
            migrations.CreateModel(
                "PendingEnding",
                fields=[
                    serial_id(),
                    ("recipient", models.TextField(help_text="An owner kind, or an observer.")),
                    ("owner_id", models.BigIntegerField(blank=True, db_index=True, null=True)),
                    ("task_id", models.BigIntegerField(db_index=True)),
                    (
                        "outcome",
                        models.TextField(
                            help_text="As JSON, and whole, since the task's history may be purged first."
                        ),
                    ),
                    ("faults", models.IntegerField(db_default=0)),
                    ("retry_at", models.DateTimeField(db_default=Now())),
                    ("reported", models.BooleanField(db_default=False)),
                ],
            ),
            migrations.CreateModel(
                "Recipient",
                fields=[
                    serial_id(),
                    (
                        "notification",
                        models.ForeignKey(
                            "tasks_app.notification", models.CASCADE, related_name="recipients"
                        ),
                    ),
                    ("address", models.TextField()),
                    ("delivery", models.CharField(choices=DELIVERY, default="pending", max_length=10)),
                    ("send_after", models.DateTimeField()),
                    ("error", models.TextField(blank=True)),
                ],
                options={
                    "default_permissions": (),
                    "indexes": [
                        models.Index(
                            name="belfry_recipient_waiting",
                            fields=["send_after"],
                            condition=models.Q(delivery="pending"),
                        )
                    ],
                },
            ),
            migrations.CreateModel(
                "LoggedAction",
                fields=[
                    serial_id(),
                    ("time", models.DateTimeField(db_default=Now(), db_index=True)),
                    ("account", models.TextField()),
                    ("kind", models.TextField(help_text="What the subject is, such as a job or a user.")),
                    ("subject", models.TextField()),
                    ("message", models.TextField()),
                ],
                options={"default_permissions": ()},
            ),
            migrations.CreateModel(
                "IdempotencyKey",
                fields=[
                    (
                        "digest",
                        models.CharField(
                            help_text="Of the account and its key.",
                            max_length=64,
                            primary_key=True,
                            serialize=False,
                        ),
                    ),
                    ("request", models.CharField(help_text="A digest of what was asked.", max_length=64)),
                    ("made_id", models.BigIntegerField()),
                    ("created_at", models.DateTimeField(db_default=Now(), db_index=True)),
                ],
                options={"default_permissions": ()},
            ),
            migrations.CreateModel(
                "FollowUp",
                fields=[
                    serial_id(),
                    (
                        "follows",
                        models.CharField(help_text="The name of a job of the same tenant.", max_length=200),
                    ),
                    ("job", models.ForeignKey("tasks_app.job", models.CASCADE, related_name="+")),
                ],
                options={"default_permissions": ()},
            ),
            migrations.CreateModel(
                "Submission",
                fields=[
                    ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                    ("created_at", models.DateTimeField(db_default=Now(), db_index=True)),
                    ("location", models.TextField(blank=True, help_text="Empty until it is answered.")),
                    ("messages", JSONTextField()),
                ],
                options={"default_permissions": ()},
            ),
            migrations.CreateModel(
                "Ping",
                fields=[
                    serial_id(),
                    ("job_id", models.BigIntegerField(db_index=True)),
                    ("url", models.TextField()),
                    ("created_at", models.DateTimeField(db_default=Now())),
                    ("tried_at", models.DateTimeField(blank=True, null=True)),
                ],
                options={"default_permissions": ()},
            ),
            migrations.RemoveIndex("jobrun", "belfry_unfinished_runs"),
            migrations.RemoveConstraint("jobrun", "one_run_per_slot"),
            migrations.AddField(
                "jobrun",
                "awaited_batch",
                models.BigIntegerField(blank=True, help_text="That step has run, and waits.", null=True),
            ),
            migrations.AddField(
                "jobrun",
                "backfill_id",
                models.BigIntegerField(blank=True, help_text="The backfill's first run.", null=True),
            ),
            migrations.AddField(
                "jobrun",
                "slot_zone",
                models.TextField(blank=True, help_text="If the slot is another job's.", null=True),
            ),
            migrations.AlterField(
                "jobrun",
                "trigger",
                models.CharField(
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
            migrations.AlterField(
                "jobrun",
                "skip_reason",
                models.CharField(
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
            migrations.AddField(
                "jobrun",
                "unreported_slots",
                models.BigIntegerField(blank=True, help_text="Missed, and no alert has said so.", null=True),
            ),
            migrations.AddIndex(
                "jobrun",
                models.Index(
                    name="belfry_runs_in_line",
                    fields=["job", "status", "id"],
                    condition=models.Q(finished_at=None),
                ),
            ),
            migrations.AddIndex(
                "jobrun",
                models.Index(
                    condition=models.Q(("status", "due"), ("trigger__in", ["autorun", "follow-up"])),
                    fields=["job"],
                    name="belfry_runs_unattended",
                ),
            ),
            migrations.AddIndex(
                "jobrun",
                models.Index(
                    condition=models.Q(("backfill_id__isnull", False)),
                    fields=["backfill_id"],
                    name="belfry_runs_of_backfill",
                ),
            ),
            migrations.AddIndex(
                "jobrun",
                models.Index(
                    condition=models.Q(("unreported_slots__isnull", False)),
                    fields=["id"],
                    name="belfry_runs_unreported",
                ),
            ),
            migrations.AddIndex(
                "jobrun",
                models.Index(
                    condition=models.Q(("backfill_id", models.F("id"))),
                    fields=["id"],
                    name="belfry_backfills",
                ),
            ),
            migrations.AddConstraint(
                "jobrun",
                models.UniqueConstraint(
                    condition=models.Q(("trigger", "schedule")),
                    fields=("job", "slot"),
                    name="one_run_per_slot",
                ),
            ),
            migrations.AddField(
                "workflowrun",
                "steps_ahead",
                JSONTextField(blank=True, null=True, help_text="That step, and those that were to follow."),
            ),
            migrations.AddField(
                "workflowrun",
                "undo",
                JSONTextField(blank=True, help_text="The tasks that would undo its steps.", null=True),
            ),
            migrations.AlterModelTable("alerttally", "tasks_app_alerttally"),
            migrations.RenameModel("AlertTally", "AlertCounter"),
            migrations.AddField(
                "notification",
                "addressed",
                models.BooleanField(db_default=False, help_text="Its recipients have been decided."),
            ),
            migrations.AlterField(
                "notification",
                "delivery",
                models.CharField(choices=DELIVERY, default="pending", max_length=10),
            ),
            migrations.AlterModelOptions(
                "apitoken",
                options={
                    "permissions": [
                        ("read_control_api", "Can read the status of jobs through the control API")
                    ],
                    "verbose_name": "API token",
                },
            ),
            migrations.AddField(
                "recurrenttask",
                "note",
                models.TextField(
                    blank=True, help_text="What its owner remembers from the last firing.", null=True
                ),
            ),
            migrations.AddField(
                "recurrenttask",
                "holiday_check_time",
                models.DateTimeField(
                    blank=True, help_text="When a slot may next be skipped for a holiday.", null=True
                ),
            ),
            migrations.AddIndex(
                "recurrenttask",
                models.Index(
                    condition=models.Q(("holiday_check_time__isnull", False)),
                    fields=["holiday_check_time"],
                    name="belfry_holiday_checks",
                ),
            ),
            migrations.AddIndex("followup", models.Index(fields=["follows"], name="belfry_followed_jobs")),
            migrations.AddField(
                "job",
                "spread",
                models.FloatField(
                    blank=True, help_text="Up to so many seconds from slot to start.", null=True
                ),
            ),
            migrations.AddField(
                "job",
                "expect_success_every",
                models.FloatField(blank=True, help_text="In seconds.", null=True),
            ),
            migrations.AddField("job", "last_success_at", models.DateTimeField(blank=True, null=True)),
            migrations.AddField(
                "job",
                "ping_urls",
                JSONTextField(blank=True, help_text="By event.", null=True, verbose_name="ping URLs"),
            ),
            migrations.AddIndex(
                "job",
                models.Index(
                    condition=models.Q(("expect_success_every__isnull", False)),
                    fields=["id"],
                    name="belfry_job_expecting",
                ),
            ),
            migrations.AddIndex(
                "job",
                models.Index(
                    condition=models.Q(("last_status", "failed")), fields=["id"], name="belfry_job_failed"
                ),
            ),
            migrations.AddField(
                "jobversion",
                "spread",
                models.FloatField(
                    blank=True, help_text="Up to so many seconds from slot to start.", null=True
                ),
            ),
            migrations.AddField(
                "jobversion",
                "expect_success_every",
                models.FloatField(blank=True, help_text="In seconds.", null=True),
            ),
            migrations.AddField(
                "jobversion",
                "ping_urls",
                JSONTextField(blank=True, help_text="By event.", null=True, verbose_name="ping URLs"),
            ),
            migrations.AddField(
                "suspension",
                "exempt_jobs",
                JSONTextField(blank=True, help_text="The ids of jobs that fire all the same.", null=True),
            ),
            on_postgresql(NO_OVERLAP.format(BOX), NO_OVERLAP.format(RANGES)),
            migrations.RunPython(carry_over_endings, migrations.RunPython.noop),
            migrations.DeleteModel("StepEnding"),
            on_postgresql(REFUSING_VIEW, "DROP VIEW tasks_app_stepending"),
            migrations.RunPython(note_last_successes, migrations.RunPython.noop),
        ],
    )
