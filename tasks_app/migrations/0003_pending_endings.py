"""One table for the endings that any owner has yet to take, in the place of one for jobs alone."""

import json
from typing import Any

from django.db import migrations, models
from django.db.models.functions import Now

import tasks_app.models.fields


def carry_over(apps: Any, schema_editor: Any) -> None:
    alias = schema_editor.connection.alias
    if schema_editor.connection.vendor == "postgresql":  # Or a worker could add one that is then dropped.
        schema_editor.execute("LOCK TABLE tasks_app_stepending")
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


def leave_view(apps: Any, schema_editor: Any) -> None:
    """For a worker of the first release that ends a step while the job is held, as only PostgreSQL allows.

    With no table it would record the step as failed. It takes this view's refusal for an outage, and tries
    again until the job is free.
    """
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute(
            """CREATE VIEW tasks_app_stepending (run_id, status, started_at, duration, exit_code, error)
               AS SELECT 0::bigint, ''::text, now(), 0::float8, 0, ''::text WHERE false"""
        )


def drop_view(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute("DROP VIEW IF EXISTS tasks_app_stepending")


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0002_postgresql")]
    operations = [
        migrations.CreateModel(
            name="PendingEnding",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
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
        migrations.RunPython(carry_over, migrations.RunPython.noop),
        migrations.DeleteModel(name="StepEnding"),
        migrations.RunPython(leave_view, drop_view),
        migrations.AddIndex(
            model_name="jobrun",
            index=models.Index(
                name="belfry_runs_in_line",
                fields=["job", "status", "id"],
                condition=models.Q(finished_at=None),
            ),
        ),
        migrations.RemoveIndex(model_name="jobrun", name="belfry_unfinished_runs"),
        migrations.AddField(
            model_name="workflowrun",
            name="steps_ahead",
            field=tasks_app.models.fields.JSONTextField(
                blank=True, null=True, help_text="That step, and those that were to follow."
            ),
        ),
    ]
