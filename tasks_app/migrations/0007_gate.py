"""The gate. It also keeps the processes of the first release from claiming or moving tasks."""

from typing import Any

from django.db import migrations, models

TASKS = "tasks_app_workertask"


def prepare(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor == "postgresql":
        # All at once, or each step could deadlock with a worker.
        schema_editor.execute(f"LOCK TABLE {TASKS}, tasks_app_futuretask, tasks_app_queue, tasks_app_taskrun")
    else:  # SQLite alters a table by copying it, which forgets the ids that have been given out.
        schema_editor.execute(f"UPDATE sqlite_sequence SET name = 'kept' WHERE name = '{TASKS}'")


def finish(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute("ALTER INDEX belfry_running SET (deduplicate_items = off)")
    else:
        schema_editor.execute(f"DELETE FROM sqlite_sequence WHERE name = '{TASKS}'")
        schema_editor.execute(f"UPDATE sqlite_sequence SET name = '{TASKS}' WHERE name = 'kept'")


class Migration(migrations.Migration):
    dependencies = [
        ("tasks_app", "0006_action_log"),
    ]

    operations = [
        migrations.RunPython(prepare, finish),
        migrations.CreateModel(
            name="AbsorbedCall",
            fields=[
                ("task_id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("leader_id", models.BigIntegerField(db_index=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="FairClock",
            fields=[
                ("lane", models.BigIntegerField(primary_key=True, serialize=False)),
                ("turn", models.BigIntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="LimitOverride",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("size", models.FloatField()),
            ],
            options={
                "default_permissions": ("view",),
                "verbose_name": "limit",
            },
        ),
        migrations.CreateModel(
            name="RateBucket",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "limit_key", "until", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("limit_key", models.BigIntegerField()),
                ("until", models.BigIntegerField(db_index=True, help_text="Microseconds since the epoch.")),
                ("starts", models.IntegerField()),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.DeleteModel(
            name="Pace",
        ),
        migrations.RemoveIndex(
            model_name="workertask",
            name="belfry_ready",
        ),
        migrations.RemoveIndex(
            model_name="workertask",
            name="belfry_running",
        ),
        migrations.RemoveIndex(
            model_name="workertask",
            name="belfry_parked",
        ),
        migrations.AddField(
            model_name="futuretask",
            name="fair_key",
            field=models.BigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="futuretask",
            name="keys",
            field=models.TextField(
                blank=True, help_text="As JSON, its key under each of its limits.", null=True
            ),
        ),
        migrations.AddField(
            model_name="futuretask",
            name="order_key",
            field=models.BigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="futuretask",
            name="unique_key",
            field=models.BigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="taskrun",
            name="absorbed_by",
            field=models.BigIntegerField(blank=True, help_text="The task that ran in its place.", null=True),
        ),
        migrations.AddField(
            model_name="workertask",
            name="fair_key",
            field=models.BigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="workertask",
            name="in_turn",
            field=models.BooleanField(db_default=False, help_text="Its claim runs one task at a time."),
        ),
        migrations.AddField(
            model_name="workertask",
            name="is_retry",
            field=models.BooleanField(db_default=False),
        ),
        migrations.AddField(
            model_name="workertask",
            name="keys",
            field=models.TextField(
                blank=True, help_text="As JSON, its key under each of its limits.", null=True
            ),
        ),
        migrations.AddField(
            model_name="workertask",
            name="order_key",
            field=models.BigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="workertask",
            name="turn",
            field=models.BigIntegerField(db_default=0, help_text="Its place among fair tasks, or 0."),
        ),
        migrations.AddField(
            model_name="workertask",
            name="unique_key",
            field=models.BigIntegerField(blank=True, null=True),
        ),
        migrations.AlterField(
            model_name="futuretask",
            name="limit_key",
            field=models.BigIntegerField(blank=True, db_default=0, null=True),
        ),
        migrations.AlterField(
            model_name="queue",
            name="paused",
            field=models.BooleanField(db_column="is_paused", default=False),
        ),
        migrations.AlterField(
            model_name="workertask",
            name="limit_key",
            field=models.BigIntegerField(
                blank=True, help_text="What it is, or was last, parked on.", null=True
            ),
        ),
        migrations.AlterField(
            model_name="workertask",
            name="lock_update_time",
            field=models.DateTimeField(blank=True, db_column="lock_renewed_at", null=True),
        ),
        migrations.AddIndex(
            model_name="futuretask",
            index=models.Index(fields=["queue", "priority", "execution_time"], name="belfry_future_lane"),
        ),
        migrations.AddIndex(
            model_name="futuretask",
            index=models.Index(
                condition=models.Q(("order_key__isnull", False)),
                fields=["order_key", "is_retry", "execution_time"],
                name="belfry_future_order",
            ),
        ),
        migrations.AddIndex(
            model_name="futuretask",
            index=models.Index(
                condition=models.Q(("unique_key__isnull", False)),
                fields=["unique_key", "is_retry"],
                name="belfry_future_unique",
            ),
        ),
        migrations.AddIndex(
            model_name="workertask",
            index=models.Index(
                condition=models.Q(("lock_token__isnull", True), ("parked", False)),
                fields=["queue", "-priority", "turn", "id"],
                name="belfry_ready",
            ),
        ),
        migrations.AddIndex(
            model_name="workertask",
            index=models.Index(
                condition=models.Q(("lock_token__isnull", False)),
                fields=["type", "lock_time"],
                name="belfry_running",
            ),
        ),
        migrations.AddIndex(
            model_name="workertask",
            index=models.Index(
                condition=models.Q(("lock_token__isnull", False), ("keys__isnull", False)),
                fields=["lock_time"],
                name="belfry_running_keyed",
            ),
        ),
        migrations.AddIndex(
            model_name="workertask",
            index=models.Index(
                condition=models.Q(("order_key__isnull", False)),
                fields=["order_key", "is_retry", "id"],
                name="belfry_order",
            ),
        ),
        migrations.AddIndex(
            model_name="workertask",
            index=models.Index(
                condition=models.Q(("unique_key__isnull", False)),
                fields=["unique_key", "is_retry", "id"],
                name="belfry_unique",
            ),
        ),
        migrations.AddIndex(
            model_name="workertask",
            index=models.Index(
                condition=models.Q(("fair_key__isnull", False)),
                fields=["fair_key", "turn"],
                name="belfry_fair",
            ),
        ),
        migrations.AddIndex(
            model_name="workertask",
            index=models.Index(
                condition=models.Q(("parked", True)),
                fields=["limit_key", "queue", "-priority", "turn", "id"],
                name="belfry_parked",
            ),
        ),
        migrations.AddConstraint(
            model_name="workertask",
            constraint=models.CheckConstraint(
                condition=models.Q(("limit_key", 0), _negated=True), name="not_moved_by_the_first_release"
            ),
        ),
        migrations.RunPython(finish, prepare),
    ]
