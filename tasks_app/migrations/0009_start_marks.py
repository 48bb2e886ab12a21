from typing import Any

from django.db import migrations, models


def unlog(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute("ALTER TABLE tasks_app_startmark SET UNLOGGED")


class Migration(migrations.Migration):
    dependencies = [
        ("tasks_app", "0008_celery_calls"),
    ]

    operations = [
        migrations.CreateModel(
            name="StartMark",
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
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddField(
            model_name="worker",
            name="is_stopping",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.RunPython(unlog, migrations.RunPython.noop),
    ]
