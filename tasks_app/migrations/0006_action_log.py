from itertools import islice
from typing import Any

from django.apps import apps as installed
from django.contrib.auth import get_user_model
from django.db import migrations, models
from django.db.models.functions import Now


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
    dependencies = [("tasks_app", "0005_envelope")]

    operations = [
        migrations.AlterModelOptions(
            name="apitoken",
            options={
                "permissions": [("read_control_api", "Can read the status of jobs through the control API")],
                "verbose_name": "API token",
            },
        ),
        migrations.CreateModel(
            name="LoggedAction",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("time", models.DateTimeField(db_default=Now(), db_index=True)),
                ("account", models.TextField()),
                ("kind", models.TextField(help_text="What the subject is, such as a job or a user.")),
                ("subject", models.TextField()),
                ("message", models.TextField()),
            ],
            options={"default_permissions": ()},
        ),
        migrations.RunPython(copy_admin_log, migrations.RunPython.noop),
    ]
