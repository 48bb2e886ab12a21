"""The tables of tasks. Enqueueing waits for this migration, so nothing in it reads the history.

Two renamed columns and a constraint keep processes of the first release from claiming or moving tasks.
"""

from django.db import migrations, models
from django.db.models.functions import Now

from tasks_app.migrations._shared import altering, on_postgresql, serial_id
from tasks_app.models.fields import JSONTextField

IN_USE = ["workertask", "futuretask", "queue", "taskrun", "worker", "pace"]


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0002_postgresql")]
    operations = altering(
        IN_USE,
        [
            migrations.CreateModel(
                "AbsorbedCall",
                fields=[
                    ("task_id", models.BigIntegerField(primary_key=True, serialize=False)),
                    ("leader_id", models.BigIntegerField(db_index=True)),
                ],
                options={"default_permissions": ()},
            ),
            migrations.CreateModel(
                "FairClock",
                fields=[
                    ("lane", models.BigIntegerField(primary_key=True, serialize=False)),
                    ("virtual_time", models.BigIntegerField()),
                ],
                options={"default_permissions": ()},
            ),
            migrations.CreateModel(
                "LimitOverride",
                fields=[
                    ("name", models.TextField(primary_key=True, serialize=False)),
                    ("size", models.FloatField()),
                ],
                options={"default_permissions": ("view",), "verbose_name": "limit"},
            ),
            migrations.CreateModel(
                "RateBucket",
                fields=[
                    (
                        "pk",
                        models.CompositePrimaryKey(
                            "limit_key",
                            "until",
                            blank=True,
                            editable=False,
                            primary_key=True,
                            serialize=False,
                        ),
                    ),
                    ("limit_key", models.BigIntegerField()),
                    (
                        "until",
                        models.BigIntegerField(db_index=True, help_text="Microseconds since the epoch."),
                    ),
                    ("starts", models.IntegerField()),
                ],
                options={"default_permissions": ()},
            ),
            migrations.CreateModel(
                "ArmedCounter", fields=[("key", models.TextField(primary_key=True, serialize=False))]
            ),
            migrations.CreateModel(
                "CeleryResult",
                fields=[
                    ("key", models.TextField(primary_key=True, serialize=False)),
                    ("state", models.TextField()),
                    ("meta", models.TextField(help_text="As the result serializer wrote it.")),
                    ("stored_at", models.DateTimeField(db_default=Now(), db_index=True)),
                ],
            ),
            migrations.CreateModel(
                "Chord",
                fields=[
                    ("group_id", models.TextField(primary_key=True, serialize=False)),
                    ("body", models.TextField(help_text="As the serializer wrote it.")),
                    ("content_type", models.TextField()),
                    ("content_encoding", models.TextField()),
                    ("queue", models.TextField()),
                    (
                        "nested_header",
                        models.JSONField(blank=True, help_text="The results, if some are groups.", null=True),
                    ),
                    (
                        "size",
                        models.IntegerField(
                            blank=True, help_text="Known once the last member is being sent.", null=True
                        ),
                    ),
                    ("created_at", models.DateTimeField(db_default=Now())),
                ],
            ),
            migrations.CreateModel(
                "CounterShare",
                fields=[
                    serial_id(),
                    ("key", models.TextField(db_index=True)),
                    ("members", models.BigIntegerField(db_default=0)),
                    ("succeeded", models.BigIntegerField(db_default=0)),
                    ("failed", models.BigIntegerField(db_default=0)),
                    ("cancelled", models.BigIntegerField(db_default=0)),
                ],
            ),
            migrations.CreateModel(
                "Revocation",
                fields=[
                    serial_id(),
                    ("stamp", models.TextField(blank=True, help_text="Empty for an id.")),
                    ("value", models.TextField()),
                    ("revoked_at", models.DateTimeField(db_default=Now(), db_index=True)),
                ],
            ),
            migrations.CreateModel(
                "ChordPart",
                fields=[
                    serial_id(),
                    ("group_id", models.TextField()),
                    ("member_id", models.TextField()),
                    ("position", models.IntegerField(blank=True, null=True)),
                    ("state", models.TextField()),
                    ("meta", models.TextField()),
                    ("stored_at", models.DateTimeField(db_default=Now())),
                ],
                options={
                    "constraints": [
                        models.UniqueConstraint(fields=("group_id", "member_id"), name="one_part_per_member")
                    ]
                },
            ),
            migrations.CreateModel(
                "StartMark",
                fields=[
                    (
                        "pk",
                        models.CompositePrimaryKey(
                            "token", "position", blank=True, editable=False, primary_key=True, serialize=False
                        ),
                    ),
                    ("token", models.BigIntegerField()),
                    ("position", models.IntegerField()),
                    ("starts", models.BigIntegerField(blank=True, null=True)),
                    ("ended", models.TextField(blank=True, null=True)),
                ],
                options={"default_permissions": ()},
            ),
            migrations.CreateModel(
                "TaskBatch",
                fields=[
                    serial_id(),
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
                    ("created_at", models.DateTimeField(db_default=Now())),
                    ("finished_at", models.DateTimeField(blank=True, db_index=True, null=True)),
                ],
                options={"verbose_name": "batch", "verbose_name_plural": "batches"},
            ),
            migrations.CreateModel(
                "StatisticsCursor",
                fields=[
                    serial_id(),
                    ("last_run_id", models.BigIntegerField(default=0)),
                    (
                        "last_minute",
                        models.JSONField(default=list, help_text="Rows of second, queue, status and count."),
                    ),
                ],
                options={"default_permissions": ()},
            ),
            migrations.CreateModel(
                "TypeStatistics",
                fields=[
                    serial_id(),
                    (
                        "width",
                        models.IntegerField(help_text="The stretch's length in seconds, or 0 for all time."),
                    ),
                    (
                        "start",
                        models.BigIntegerField(help_text="In seconds since the epoch, or 0 for all time."),
                    ),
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
            migrations.AddField(
                "futuretask",
                "external_id",
                models.TextField(blank=True, help_text="Its id elsewhere, such as in Celery.", null=True),
            ),
            migrations.AddField("futuretask", "headers", JSONTextField(blank=True, null=True)),
            migrations.AddField("futuretask", "fair_key", models.BigIntegerField(blank=True, null=True)),
            migrations.AddField(
                "futuretask",
                "keys",
                models.TextField(
                    blank=True, help_text="As JSON, its key under each of its limits.", null=True
                ),
            ),
            migrations.AddField("futuretask", "order_key", models.BigIntegerField(blank=True, null=True)),
            migrations.AddField("futuretask", "unique_key", models.BigIntegerField(blank=True, null=True)),
            migrations.AlterField(
                "futuretask", "limit_key", models.BigIntegerField(blank=True, db_default=0, null=True)
            ),
            migrations.AddIndex(
                "futuretask",
                models.Index(
                    condition=models.Q(("external_id__isnull", False)),
                    fields=["external_id"],
                    name="belfry_future_external_id",
                ),
            ),
            migrations.AddIndex(
                "futuretask",
                models.Index(fields=["queue", "priority", "execution_time"], name="belfry_future_lane"),
            ),
            migrations.AddIndex(
                "futuretask",
                models.Index(
                    condition=models.Q(("order_key__isnull", False)),
                    fields=["order_key", "is_retry", "execution_time"],
                    name="belfry_future_order",
                ),
            ),
            migrations.AddIndex(
                "futuretask",
                models.Index(
                    condition=models.Q(("unique_key__isnull", False)),
                    fields=["unique_key", "is_retry"],
                    name="belfry_future_unique",
                ),
            ),
            migrations.AddField(
                "taskrun",
                "external_id",
                models.TextField(blank=True, help_text="Its id elsewhere, such as in Celery.", null=True),
            ),
            migrations.AddField("taskrun", "headers", JSONTextField(blank=True, null=True)),
            migrations.AddField(
                "taskrun",
                "absorbed_by",
                models.BigIntegerField(blank=True, help_text="The task that ran in its place.", null=True),
            ),
            migrations.AddField(
                "taskrun",
                "external_result",
                models.TextField(blank=True, help_text="For whoever knows its external id.", null=True),
            ),
            migrations.AlterField(
                "taskrun",
                "status",
                models.CharField(
                    choices=[
                        ("succeeded", "Succeeded"),
                        ("failed", "Failed"),
                        ("timed_out", "Timed out"),
                        ("lost", "Worker lost"),
                        ("cancelled", "Cancelled"),
                        ("postponed", "Postponed"),
                        ("forwarded", "Sent to the broker"),
                    ],
                    max_length=10,
                ),
            ),
            migrations.AddField(
                "taskrun",
                "due_at",
                models.DateTimeField(blank=True, help_text="When it began to wait.", null=True),
            ),
            migrations.AddField("taskrun", "log", models.TextField(blank=True, null=True)),
            migrations.AddField(
                "taskrun",
                "progress",
                JSONTextField(blank=True, help_text="How much is done, and of how much.", null=True),
            ),
            migrations.AddField(
                "taskrun",
                "dismissed_at",
                models.DateTimeField(blank=True, help_text="Its failure needs nothing more.", null=True),
            ),
            migrations.RemoveIndex("workertask", "belfry_ready"),
            migrations.RemoveIndex("workertask", "belfry_running"),
            migrations.RemoveIndex("workertask", "belfry_parked"),
            migrations.AddField(
                "workertask",
                "external_id",
                models.TextField(blank=True, help_text="Its id elsewhere, such as in Celery.", null=True),
            ),
            migrations.AddField("workertask", "headers", JSONTextField(blank=True, null=True)),
            migrations.AddField("workertask", "fair_key", models.BigIntegerField(blank=True, null=True)),
            migrations.AddField(
                "workertask",
                "in_sequence",
                models.BooleanField(db_default=False, help_text="Its claim runs one task at a time."),
            ),
            migrations.AddField("workertask", "is_retry", models.BooleanField(db_default=False)),
            migrations.AddField(
                "workertask",
                "keys",
                models.TextField(
                    blank=True, help_text="As JSON, its key under each of its limits.", null=True
                ),
            ),
            migrations.AddField("workertask", "order_key", models.BigIntegerField(blank=True, null=True)),
            migrations.AddField(
                "workertask",
                "virtual_time",
                models.BigIntegerField(db_default=0, help_text="Its place among fair tasks, or 0."),
            ),
            migrations.AddField("workertask", "unique_key", models.BigIntegerField(blank=True, null=True)),
            migrations.AlterField(
                "workertask",
                "limit_key",
                models.BigIntegerField(
                    blank=True, help_text="What it is, or was last, parked on.", null=True
                ),
            ),
            migrations.AlterField(
                "workertask",
                "lock_update_time",
                models.DateTimeField(blank=True, db_column="lock_renewed_at", null=True),
            ),
            migrations.AddField("workertask", "log", models.TextField(blank=True, null=True)),
            migrations.AddField(
                "workertask",
                "progress",
                JSONTextField(blank=True, help_text="How much is done, and of how much.", null=True),
            ),
            migrations.AddIndex(
                "workertask",
                models.Index(
                    condition=models.Q(("external_id__isnull", False)),
                    fields=["external_id"],
                    name="belfry_task_external_id",
                ),
            ),
            migrations.AddIndex(
                "workertask",
                models.Index(
                    condition=models.Q(("lock_token__isnull", True), ("parked", False)),
                    fields=["queue", "-priority", "virtual_time", "id"],
                    name="belfry_ready",
                ),
            ),
            migrations.AddIndex(
                "workertask",
                models.Index(
                    condition=models.Q(("lock_token__isnull", False)),
                    fields=["type", "lock_time"],
                    name="belfry_running",
                ),
            ),
            migrations.AddIndex(
                "workertask",
                models.Index(
                    condition=models.Q(("lock_token__isnull", False), ("keys__isnull", False)),
                    fields=["lock_time"],
                    name="belfry_running_keyed",
                ),
            ),
            migrations.AddIndex(
                "workertask",
                models.Index(
                    condition=models.Q(("order_key__isnull", False)),
                    fields=["order_key", "is_retry", "id"],
                    name="belfry_order",
                ),
            ),
            migrations.AddIndex(
                "workertask",
                models.Index(
                    condition=models.Q(("unique_key__isnull", False)),
                    fields=["unique_key", "is_retry", "id"],
                    name="belfry_unique",
                ),
            ),
            migrations.AddIndex(
                "workertask",
                models.Index(
                    condition=models.Q(("fair_key__isnull", False)),
                    fields=["fair_key", "virtual_time"],
                    name="belfry_fair",
                ),
            ),
            migrations.AddIndex(
                "workertask",
                models.Index(
                    condition=models.Q(("parked", True)),
                    fields=["limit_key", "queue", "-priority", "virtual_time", "id"],
                    name="belfry_parked",
                ),
            ),
            migrations.AddConstraint(
                "workertask",
                models.CheckConstraint(
                    condition=models.Q(("limit_key", 0), _negated=True), name="not_moved_by_the_first_release"
                ),
            ),
            migrations.DeleteModel("Pace"),
            migrations.AlterField(
                "queue", "paused", models.BooleanField(db_column="is_paused", default=False)
            ),
            migrations.AddField(
                "worker",
                "celery_queues",
                models.JSONField(blank=True, help_text="Those that it consumes at the broker.", null=True),
            ),
            migrations.AddField(
                "worker", "is_stopping", models.BooleanField(db_default=False, default=False)
            ),
            on_postgresql("ALTER INDEX belfry_running SET (deduplicate_items = off)"),
            on_postgresql("ALTER TABLE tasks_app_startmark SET UNLOGGED"),
        ],
    )
