"""What reads a whole history, and so is done apart. Only the recording of runs waits for it."""

from itertools import islice
from typing import Any

from django.apps import apps as installed
from django.contrib.auth import get_user_model
from django.db import migrations, models


def copy_admin_log(apps: Any, schema_editor: Any) -> None:
    """The admin is optional and may be installed later, so no migration of it can be a dependency."""
    if not installed.is_installed("django.contrib.admin"):
        return
    from django.contrib.admin.models import DELETION, LogEntry

    database = schema_editor.connection
    if LogEntry._meta.db_table not in database.introspection.table_names():
        return
    users = get_user_model()
    logged = ["tasks_app", "django_celery_beat"]
    if installed.is_installed("scheduler_project"):
        logged += ["auth", "axes"]
    kinds = {
        (each._meta.app_label, each._meta.model_name): each._meta.verbose_name
        for each in installed.get_models()
    }
    entries = LogEntry.objects.using(database.alias).filter(content_type__app_label__in=logged).order_by("id")
    rows = entries.values_list(
        *("action_time", f"user__{users.USERNAME_FIELD}", "content_type__app_label", "content_type__model"),
        *("object_repr", "action_flag", "change_message"),
    ).iterator()
    action = apps.get_model("tasks_app", "LoggedAction")
    while chunk := list(islice(rows, 1000)):
        action.objects.using(database.alias).bulk_create(
            action(
                time=time,
                account=str(account),
                kind=str(kinds.get((app, model), model)),
                subject=subject,
                message="Deleted."
                if flag == DELETION
                else LogEntry(change_message=message).get_change_message(),
            )
            for time, account, app, model, subject, flag, message in chunk
        )


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0004_jobs")]
    operations = [
        migrations.RunPython(copy_admin_log, migrations.RunPython.noop),
        migrations.AddIndex(
            "taskrun",
            models.Index(
                condition=models.Q(("external_id__isnull", False)),
                fields=["external_id"],
                name="belfry_run_external_id",
            ),
        ),
        migrations.AddIndex(
            "taskrun",
            models.Index(
                condition=models.Q(models.Q(("status", "succeeded"), _negated=True), ("task_id__gt", 0)),
                fields=["task_id"],
                name="belfry_task_unsuccessful",
            ),
        ),
        migrations.AddIndex(
            "taskrun",
            models.Index(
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
