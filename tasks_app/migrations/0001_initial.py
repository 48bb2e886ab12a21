import datetime
import uuid

import django.db.models.deletion
import django.db.models.functions.datetime
from django.conf import settings
from django.db import migrations, models

import tasks_app.models.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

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
            name="CancelRequest",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("task_id", models.BigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="DeclaredRow",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("app", models.TextField()),
                ("was_switched_off", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("description", models.TextField(blank=True)),
                ("schedule", tasks_app.models.fields.JSONTextField()),
                ("steps", tasks_app.models.fields.JSONTextField()),
                (
                    "options",
                    tasks_app.models.fields.JSONTextField(
                        blank=True, default=dict, help_text="Task options for every step."
                    ),
                ),
                ("is_active", models.BooleanField(default=True)),
                (
                    "missed",
                    models.CharField(
                        choices=[
                            ("latest", "Catch up with one run"),
                            ("skip", "Skip them"),
                            ("all", "Run every one"),
                        ],
                        default="latest",
                        max_length=10,
                        verbose_name="missed slots",
                    ),
                ),
                (
                    "overlap",
                    models.CharField(
                        choices=[
                            ("wait", "The newest slot waits"),
                            ("skip", "Skip the slot"),
                            ("allow", "Run side by side"),
                        ],
                        default="wait",
                        max_length=10,
                    ),
                ),
                (
                    "max_parallel_runs",
                    models.PositiveIntegerField(default=1, help_text="Runs beyond this many overlap."),
                ),
                (
                    "notify",
                    tasks_app.models.fields.JSONTextField(
                        blank=True, default=list, help_text="Further addresses for failure mail."
                    ),
                ),
                ("party_id", models.UUIDField(blank=True, null=True)),
                (
                    "origin",
                    models.TextField(
                        blank=True, help_text="What maintains the job, such as settings or a crontab."
                    ),
                ),
                (
                    "metadata",
                    tasks_app.models.fields.JSONTextField(
                        blank=True, default=dict, help_text="Kept for the writer. No run reads it."
                    ),
                ),
                ("version", models.PositiveIntegerField()),
                ("valid_from", models.DateTimeField()),
                ("modified_by", models.CharField(max_length=200)),
                ("performed_by", models.CharField(max_length=200)),
                (
                    "change_reason_code",
                    models.CharField(
                        choices=[
                            ("system.new_record", "Created"),
                            ("system.update", "Changed"),
                            ("system.import", "Imported"),
                            ("system.restore", "Restored an earlier version"),
                            ("system.external_change", "Changed directly in the database"),
                            ("common.correction", "Corrected a mistake"),
                            ("common.maintenance", "Maintenance"),
                            ("common.other", "Other"),
                        ],
                        max_length=40,
                    ),
                ),
                ("change_commentary", models.TextField(blank=True)),
                ("uuid", models.UUIDField(default=uuid.uuid4, unique=True)),
                ("created_by", models.CharField(max_length=200)),
                ("created_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("deleted_at", models.DateTimeField(blank=True, null=True)),
                ("run_count", models.BigIntegerField(db_default=0)),
                ("total_duration", models.FloatField(db_default=0.0)),
                ("last_run_at", models.DateTimeField(blank=True, null=True)),
                ("last_status", models.CharField(blank=True, db_default="", max_length=10)),
                ("last_duration", models.FloatField(blank=True, null=True)),
                ("last_error", models.TextField(blank=True, db_default="")),
            ],
            options={
                "permissions": [
                    ("operate", "Can run, retry, cancel, pause and suspend"),
                    ("write_privileged_steps", "Can write shell, SQL, command and generic agent steps"),
                    ("use_control_api", "Can use the control API"),
                    ("access_all_tenants", "Can access system jobs, tasks and every tenant"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Pace",
            fields=[
                ("type", models.CharField(max_length=200, primary_key=True, serialize=False)),
                (
                    "next_start",
                    models.DateTimeField(default=datetime.datetime(2000, 1, 1, 0, 0, tzinfo=datetime.UTC)),
                ),
                (
                    "end_of_line",
                    models.DateTimeField(default=datetime.datetime(2000, 1, 1, 0, 0, tzinfo=datetime.UTC)),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Queue",
            fields=[
                ("name", models.CharField(max_length=200, primary_key=True, serialize=False)),
                ("paused", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="StepEnding",
            fields=[
                ("run_id", models.BigIntegerField(primary_key=True, serialize=False)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("due", "Due"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                            ("skipped", "Skipped"),
                        ],
                        max_length=10,
                    ),
                ),
                ("started_at", models.DateTimeField(blank=True, null=True)),
                ("duration", models.FloatField()),
                ("exit_code", models.IntegerField(blank=True, null=True)),
                ("error", models.TextField(blank=True)),
            ],
        ),
        migrations.CreateModel(
            name="Suspension",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("began_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("ended_at", models.DateTimeField(blank=True, null=True)),
                ("by", models.CharField(blank=True, max_length=200)),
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
                    models.JSONField(default=list, help_text="Those that it was told to serve, if any."),
                ),
                (
                    "excluded_queues",
                    models.JSONField(default=list, help_text="Those that it leaves to other workers."),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="AlertTally",
            fields=[
                ("subject_key", models.TextField(primary_key=True, serialize=False)),
                (
                    "scope",
                    models.TextField(help_text="As much of the subject as a task shows without a look-up."),
                ),
                ("failing", models.BooleanField(default=False)),
                ("hour_ends_at", models.DateTimeField()),
                (
                    "alerts",
                    models.IntegerField(default=0, help_text="Those of this hour that were sent one by one."),
                ),
                ("digest_sent_early", models.BooleanField(default=False)),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("failing", True)), fields=["scope"], name="belfry_failing"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="ApiToken",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(help_text="What will use it.", max_length=200)),
                ("hint", models.CharField(editable=False, max_length=11, verbose_name="begins with")),
                ("digest", models.CharField(editable=False, max_length=64, unique=True)),
                (
                    "created_at",
                    models.DateTimeField(
                        db_default=django.db.models.functions.datetime.Now(), editable=False
                    ),
                ),
                ("last_used_at", models.DateTimeField(editable=False, null=True)),
                ("revoked_at", models.DateTimeField(editable=False, null=True)),
                (
                    "user",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="belfry_tokens",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name": "API token",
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
            name="AgentCursor",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "key",
                    models.CharField(
                        help_text="A digest of the job's id and the step.", max_length=64, unique=True
                    ),
                ),
                ("position", models.TextField(help_text="The row's primary key.")),
                (
                    "job",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="tasks_app.job",
                    ),
                ),
            ],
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
                ("owner_kind", models.CharField(blank=True, max_length=20, null=True)),
                ("owner_id", models.BigIntegerField(blank=True, null=True)),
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
                    models.UniqueConstraint(fields=("type", "name"), name="one_bookmark_per_schedule"),
                    models.UniqueConstraint(fields=("owner_kind", "owner_id"), name="one_bookmark_per_owner"),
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
                        fields=["finished_at", "id", "status", "queue"],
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
            name="Tenant",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200, unique=True)),
                (
                    "members",
                    models.ManyToManyField(
                        blank=True, related_name="belfry_tenants", to=settings.AUTH_USER_MODEL
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="job",
            name="tenant",
            field=models.ForeignKey(
                blank=True,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="jobs",
                to="tasks_app.tenant",
            ),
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
                (
                    "due_time",
                    models.DateTimeField(
                        db_default=django.db.models.functions.datetime.Now(),
                        help_text="When this attempt began to wait.",
                    ),
                ),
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
        migrations.CreateModel(
            name="WorkflowRun",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("key", models.CharField(max_length=32, verbose_name="id")),
                ("store", models.CharField(max_length=200)),
                ("revision", models.IntegerField(db_default=1)),
                ("status", models.TextField(help_text="A hook may set any text.")),
                ("message", tasks_app.models.fields.JSONTextField()),
                ("workflow", models.TextField(blank=True, db_default="")),
                (
                    "step",
                    models.TextField(
                        blank=True, db_default="", help_text="The step that it is at or ended at."
                    ),
                ),
                (
                    "queue",
                    models.TextField(
                        db_default="workflow", help_text="Where its deadline and its routing run."
                    ),
                ),
                ("waits_for", models.TextField(blank=True, db_default="")),
                ("deadline", models.DateTimeField(blank=True, null=True)),
                (
                    "task_id",
                    models.BigIntegerField(
                        blank=True, help_text="It has the lock as long as it lives.", null=True
                    ),
                ),
                (
                    "locked_by",
                    models.TextField(
                        blank=True, db_default="", help_text="Who took the lock outside any task."
                    ),
                ),
                ("locked_until", models.DateTimeField(blank=True, null=True)),
                ("created_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("updated_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("finished_at", models.DateTimeField(blank=True, null=True)),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("finished_at__isnull", False)),
                        fields=["finished_at"],
                        name="belfry_finished_flows",
                    )
                ],
                "constraints": [models.UniqueConstraint(fields=("key", "store"), name="one_document_per_id")],
            },
        ),
        migrations.CreateModel(
            name="WorkflowKey",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("view", models.CharField(max_length=200)),
                ("digest", models.CharField(help_text="Of the store, the view and the key.", max_length=32)),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="keys",
                        to="tasks_app.workflowrun",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="WorkflowEvent",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("event_id", models.CharField(max_length=200)),
                ("data", tasks_app.models.fields.JSONTextField(blank=True, null=True)),
                ("received_at", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("used", models.BooleanField(db_default=False)),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="events",
                        to="tasks_app.workflowrun",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="WorkflowView",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("store", models.CharField(max_length=200)),
                ("name", models.CharField(max_length=200)),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("store", "name"), name="view_is_built_once")],
            },
        ),
        migrations.CreateModel(
            name="JobRun",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("version", models.PositiveIntegerField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("due", "Due"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                            ("skipped", "Skipped"),
                        ],
                        max_length=10,
                    ),
                ),
                (
                    "trigger",
                    models.CharField(
                        choices=[("schedule", "Schedule"), ("manual", "Manual"), ("autorun", "Autorun")],
                        db_default="schedule",
                        max_length=10,
                    ),
                ),
                ("triggered_by", models.CharField(blank=True, db_default="", max_length=200)),
                (
                    "triggered_at",
                    models.DateTimeField(db_default=django.db.models.functions.datetime.Now(), db_index=True),
                ),
                (
                    "slot",
                    models.DateTimeField(
                        blank=True, help_text="For a skipped stretch, its first slot.", null=True
                    ),
                ),
                ("last_slot", models.DateTimeField(blank=True, null=True)),
                ("slot_count", models.BigIntegerField(db_default=1)),
                (
                    "skip_reason",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("missed", "No scheduler was running"),
                            ("overlap", "An earlier run was still going"),
                            ("suspended", "The scheduler was suspended"),
                            ("inactive", "The job was switched off while the run waited"),
                            ("error", "An error kept the job from firing"),
                        ],
                        db_default="",
                        max_length=10,
                    ),
                ),
                (
                    "step",
                    models.IntegerField(
                        db_default=0, help_text="The step that it is at or ended at, counted from 0."
                    ),
                ),
                (
                    "admitted_at",
                    models.DateTimeField(blank=True, help_text="If it was held back or resumed.", null=True),
                ),
                (
                    "started_at",
                    models.DateTimeField(
                        blank=True, help_text="Known once the first step has ended.", null=True
                    ),
                ),
                ("finished_at", models.DateTimeField(blank=True, null=True)),
                (
                    "duration",
                    models.FloatField(blank=True, help_text="The seconds that its steps took.", null=True),
                ),
                ("exit_code", models.IntegerField(blank=True, null=True)),
                ("error", models.TextField(blank=True, db_default="")),
                ("cancel_requested", models.BooleanField(db_default=False)),
                ("was_resumed", models.BooleanField(db_default=False)),
                ("overrun_reported", models.BooleanField(db_default=False)),
                (
                    "counted_duration",
                    models.FloatField(blank=True, help_text="Its share of the job's counters.", null=True),
                ),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="runs",
                        to="tasks_app.job",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["job", "-id"], name="belfry_runs_of_job"),
                    models.Index(
                        condition=models.Q(("finished_at", None)),
                        fields=["job"],
                        name="belfry_unfinished_runs",
                    ),
                ],
                "constraints": [
                    models.UniqueConstraint(fields=("job", "slot"), name="one_run_per_slot"),
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("status__in", ["due", "running"]), ("finished_at", None)),
                            models.Q(
                                models.Q(("status__in", ["due", "running"]), _negated=True),
                                models.Q(("finished_at", None), _negated=True),
                            ),
                            _connector="OR",
                        ),
                        name="run_is_over_when_it_has_an_end",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="JobVersion",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("description", models.TextField(blank=True)),
                ("schedule", tasks_app.models.fields.JSONTextField()),
                ("steps", tasks_app.models.fields.JSONTextField()),
                (
                    "options",
                    tasks_app.models.fields.JSONTextField(
                        blank=True, default=dict, help_text="Task options for every step."
                    ),
                ),
                ("is_active", models.BooleanField(default=True)),
                (
                    "missed",
                    models.CharField(
                        choices=[
                            ("latest", "Catch up with one run"),
                            ("skip", "Skip them"),
                            ("all", "Run every one"),
                        ],
                        default="latest",
                        max_length=10,
                        verbose_name="missed slots",
                    ),
                ),
                (
                    "overlap",
                    models.CharField(
                        choices=[
                            ("wait", "The newest slot waits"),
                            ("skip", "Skip the slot"),
                            ("allow", "Run side by side"),
                        ],
                        default="wait",
                        max_length=10,
                    ),
                ),
                (
                    "max_parallel_runs",
                    models.PositiveIntegerField(default=1, help_text="Runs beyond this many overlap."),
                ),
                (
                    "notify",
                    tasks_app.models.fields.JSONTextField(
                        blank=True, default=list, help_text="Further addresses for failure mail."
                    ),
                ),
                ("party_id", models.UUIDField(blank=True, null=True)),
                (
                    "origin",
                    models.TextField(
                        blank=True, help_text="What maintains the job, such as settings or a crontab."
                    ),
                ),
                (
                    "metadata",
                    tasks_app.models.fields.JSONTextField(
                        blank=True, default=dict, help_text="Kept for the writer. No run reads it."
                    ),
                ),
                ("version", models.PositiveIntegerField()),
                ("valid_from", models.DateTimeField()),
                ("modified_by", models.CharField(max_length=200)),
                ("performed_by", models.CharField(max_length=200)),
                (
                    "change_reason_code",
                    models.CharField(
                        choices=[
                            ("system.new_record", "Created"),
                            ("system.update", "Changed"),
                            ("system.import", "Imported"),
                            ("system.restore", "Restored an earlier version"),
                            ("system.external_change", "Changed directly in the database"),
                            ("common.correction", "Corrected a mistake"),
                            ("common.maintenance", "Maintenance"),
                            ("common.other", "Other"),
                        ],
                        max_length=40,
                    ),
                ),
                ("change_commentary", models.TextField(blank=True)),
                (
                    "valid_to",
                    models.DateTimeField(blank=True, help_text="Empty while it is current.", null=True),
                ),
                (
                    "job",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="versions",
                        to="tasks_app.job",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("job", "version"), name="one_row_per_version"),
                    models.UniqueConstraint(
                        condition=models.Q(("valid_to", None)), fields=("job",), name="one_current_version"
                    ),
                    models.CheckConstraint(
                        condition=models.Q(("valid_to__gt", models.F("valid_from"))),
                        name="version_has_a_period",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Notification",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("failure", "Failure"),
                            ("warning", "Warning"),
                            ("digest", "Digest"),
                            ("recovery", "Recovery"),
                        ],
                        max_length=10,
                    ),
                ),
                ("subject_key", models.TextField(help_text="What it is about, such as job:12.")),
                ("title", models.TextField()),
                ("body", models.TextField()),
                (
                    "count",
                    models.BigIntegerField(default=1, help_text="The alerts that a digest stands for."),
                ),
                (
                    "facts",
                    tasks_app.models.fields.JSONTextField(
                        blank=True, default=dict, help_text="The values of the mail's placeholders."
                    ),
                ),
                ("run_model", models.CharField(blank=True, max_length=100)),
                ("run_id", models.CharField(blank=True, max_length=100)),
                (
                    "created_at",
                    models.DateTimeField(db_default=django.db.models.functions.datetime.Now(), db_index=True),
                ),
                ("read_at", models.DateTimeField(blank=True, null=True)),
                ("extra_recipients", tasks_app.models.fields.JSONTextField(blank=True, default=list)),
                (
                    "delivery",
                    models.CharField(
                        choices=[
                            ("held", "Held until the hour is over"),
                            ("pending", "Waiting to be mailed"),
                            ("sent", "Mailed"),
                            ("refused", "Refused by the mail server"),
                            ("not_mailed", "Not mailed"),
                        ],
                        default="pending",
                        max_length=10,
                    ),
                ),
                ("send_after", models.DateTimeField(db_default=django.db.models.functions.datetime.Now())),
                ("sent_at", models.DateTimeField(blank=True, null=True)),
                ("delivery_error", models.TextField(blank=True)),
                (
                    "tenant",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="notifications",
                        to="tasks_app.tenant",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("delivery__in", ["held", "pending"])),
                        fields=["send_after"],
                        name="belfry_unsent",
                    ),
                    models.Index(fields=["subject_key", "delivery"], name="belfry_notification_subject"),
                ],
            },
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["name"], name="belfry_job_name"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("origin", ""), _negated=True), fields=["origin"], name="belfry_job_origin"
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("deleted_at", None)), fields=("tenant", "name"), name="one_job_per_name"
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("deleted_at", None), ("tenant", None)),
                fields=("name",),
                name="one_system_job_per_name",
            ),
        ),
        migrations.AddIndex(
            model_name="workflowkey",
            index=models.Index(fields=["digest", "run"], name="belfry_view_keys"),
        ),
        migrations.AddConstraint(
            model_name="workflowkey",
            constraint=models.UniqueConstraint(fields=("run", "view"), name="one_key_per_view"),
        ),
        migrations.AddConstraint(
            model_name="workflowevent",
            constraint=models.UniqueConstraint(fields=("run", "name", "event_id"), name="event_arrives_once"),
        ),
    ]
