import django.db.models.functions.datetime
from django.db import migrations, models

import tasks_app.models.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Beat",
            fields=[
                (
                    "id",
                    models.CharField(
                        help_text="New at every start.", max_length=400, primary_key=True, serialize=False
                    ),
                ),
                ("host", models.CharField(max_length=255)),
                ("pid", models.IntegerField()),
                ("started_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("last_seen", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Queue",
            fields=[
                ("name", models.CharField(max_length=200, primary_key=True, serialize=False)),
                ("paused", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                (
                    "id",
                    models.CharField(
                        help_text="New at every start.", max_length=400, primary_key=True, serialize=False
                    ),
                ),
                ("host", models.CharField(max_length=255)),
                ("pid", models.IntegerField()),
                ("started_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("last_seen", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("concurrency", models.IntegerField(default=1)),
                (
                    "queues",
                    models.JSONField(default=list, help_text="Empty for every queue but other hosts' own."),
                ),
                ("excluded_queues", models.JSONField(default=list)),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="FutureTask",
            fields=[
                ("type", models.CharField(max_length=200)),
                ("name", models.CharField(blank=True, max_length=200, null=True)),
                ("queue", models.CharField(db_default="default", max_length=200)),
                ("data", tasks_app.models.fields.JSONTextField()),
                ("options", tasks_app.models.fields.JSONTextField(default=dict)),
                ("attempt", models.IntegerField(db_default=1)),
                ("owner_kind", models.CharField(blank=True, max_length=20, null=True)),
                ("owner_id", models.BigIntegerField(blank=True, null=True)),
                ("owner_step", models.IntegerField(blank=True, null=True)),
                ("create_time", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("priority", models.IntegerField(db_default=0)),
                (
                    "attempts",
                    models.IntegerField(db_default=1, help_text="The number of the last attempt allowed."),
                ),
                ("crashes", models.SmallIntegerField(db_default=0)),
                (
                    "alone",
                    models.BooleanField(
                        db_default=False, help_text="Never claimed together with another task."
                    ),
                ),
                ("max_running", models.IntegerField(blank=True, null=True)),
                ("limit_key", models.BigIntegerField(blank=True, null=True)),
                ("unknown_since", models.DateTimeField(blank=True, null=True)),
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("execution_time", models.DateTimeField(db_index=True)),
                ("is_retry", models.BooleanField(db_default=False)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["type", "name"], name="belfry_future_by_type"),
                    models.Index(
                        condition=models.Q(("owner_id__isnull", False)),
                        fields=["owner_id"],
                        name="belfry_future_owner",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="RecurrentTask",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("type", models.CharField(max_length=200)),
                ("last_execution_time", models.DateTimeField(blank=True, null=True)),
                ("next_execution_time", models.DateTimeField(blank=True, db_index=True, null=True)),
                ("last_worker_task_id", models.BigIntegerField(blank=True, db_index=True, null=True)),
                ("last_worker_status", models.SmallIntegerField(blank=True, null=True)),
                ("last_worker_running_time", models.FloatField(blank=True, null=True)),
                ("create_time", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("change_time", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("type", "name"), name="one_bookmark_per_schedule")
                ],
            },
        ),
        migrations.CreateModel(
            name="TaskRun",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("type", models.CharField(max_length=200)),
                ("name", models.CharField(blank=True, max_length=200, null=True)),
                ("queue", models.CharField(db_default="default", max_length=200)),
                ("data", tasks_app.models.fields.JSONTextField()),
                ("options", tasks_app.models.fields.JSONTextField(default=dict)),
                ("attempt", models.IntegerField(db_default=1)),
                ("owner_kind", models.CharField(blank=True, max_length=20, null=True)),
                ("owner_id", models.BigIntegerField(blank=True, null=True)),
                ("owner_step", models.IntegerField(blank=True, null=True)),
                ("create_time", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("task_id", models.BigIntegerField(db_index=True)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("timed_out", "Timed out"),
                            ("lost", "Worker lost"),
                            ("cancelled", "Cancelled"),
                            ("postponed", "Postponed"),
                        ],
                        max_length=10,
                    ),
                ),
                ("final", models.BooleanField(help_text="No further attempt follows.")),
                ("worker", models.TextField(blank=True, null=True)),
                ("started_at", models.DateTimeField(blank=True, null=True)),
                ("finished_at", models.DateTimeField(db_index=True)),
                ("duration", models.FloatField(blank=True, help_text="In seconds.", null=True)),
                ("result", tasks_app.models.fields.JSONTextField(blank=True, null=True)),
                ("error", models.TextField(blank=True, db_default="")),
                ("traceback", models.TextField(blank=True, db_default="")),
                ("output", models.TextField(blank=True, null=True)),
                ("exit_code", models.IntegerField(blank=True, null=True)),
                (
                    "retried_as",
                    models.BigIntegerField(
                        blank=True, help_text="The task that was made to retry it.", null=True
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("status", "succeeded"), _negated=True),
                        fields=["finished_at"],
                        name="belfry_run_unsuccessful",
                    ),
                    models.Index(
                        condition=models.Q(("owner_id__isnull", False)),
                        fields=["owner_id"],
                        name="belfry_run_owner",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="WorkerTask",
            fields=[
                ("type", models.CharField(max_length=200)),
                ("name", models.CharField(blank=True, max_length=200, null=True)),
                ("queue", models.CharField(db_default="default", max_length=200)),
                ("data", tasks_app.models.fields.JSONTextField()),
                ("options", tasks_app.models.fields.JSONTextField(default=dict)),
                ("attempt", models.IntegerField(db_default=1)),
                ("owner_kind", models.CharField(blank=True, max_length=20, null=True)),
                ("owner_id", models.BigIntegerField(blank=True, null=True)),
                ("owner_step", models.IntegerField(blank=True, null=True)),
                ("create_time", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("priority", models.IntegerField(db_default=0)),
                (
                    "attempts",
                    models.IntegerField(db_default=1, help_text="The number of the last attempt allowed."),
                ),
                ("crashes", models.SmallIntegerField(db_default=0)),
                (
                    "alone",
                    models.BooleanField(
                        db_default=False, help_text="Never claimed together with another task."
                    ),
                ),
                ("max_running", models.IntegerField(blank=True, null=True)),
                ("limit_key", models.BigIntegerField(blank=True, null=True)),
                ("unknown_since", models.DateTimeField(blank=True, null=True)),
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("parked", models.BooleanField(db_default=False)),
                (
                    "cancelled",
                    models.BooleanField(db_default=False, help_text="Asked to stop while it was running."),
                ),
                ("lock_token", models.BigIntegerField(blank=True, null=True)),
                ("lock_key", models.BigIntegerField(db_default=0)),
                ("lock_time", models.DateTimeField(blank=True, null=True)),
                ("lock_update_time", models.DateTimeField(blank=True, null=True)),
                (
                    "worker",
                    models.TextField(blank=True, help_text="Empty for a lock taken by hand.", null=True),
                ),
                ("output", models.TextField(blank=True, null=True)),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("lock_token__isnull", True), ("parked", False)),
                        fields=["queue", "-priority", "id"],
                        name="belfry_ready",
                    ),
                    models.Index(
                        condition=models.Q(("lock_token__isnull", True), ("parked", False)),
                        fields=["type", "name"],
                        name="belfry_ready_by_type",
                    ),
                    models.Index(
                        condition=models.Q(("lock_token__isnull", False)),
                        fields=["type", "name"],
                        name="belfry_running",
                    ),
                    models.Index(
                        condition=models.Q(("parked", True)),
                        fields=["limit_key", "queue", "-priority", "id"],
                        name="belfry_parked",
                    ),
                    models.Index(
                        condition=models.Q(("parked", True)),
                        fields=["type", "name"],
                        name="belfry_parked_by_type",
                    ),
                    models.Index(
                        condition=models.Q(("owner_id__isnull", False)),
                        fields=["owner_id"],
                        name="belfry_task_owner",
                    ),
                ],
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("parked", True), ("lock_token__isnull", False), _negated=True),
                        name="parked_task_is_not_locked",
                    )
                ],
            },
        ),
    ]
