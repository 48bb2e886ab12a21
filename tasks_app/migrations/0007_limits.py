from django.db import migrations, models

from tasks_app.migrations._shared import altering


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0006_leaving_tenants")]
    operations = [
        migrations.CreateModel(
            "DeclaredLimits",
            [
                ("type", models.TextField(primary_key=True, serialize=False)),
                ("limits", models.TextField(help_text="As JSON.")),
                ("worker_started", models.FloatField()),
                ("renewed", models.FloatField()),
            ],
            options={"verbose_name_plural": "declared limits", "default_permissions": ()},
        ),
        *altering(
            ["workertask"],
            [
                migrations.RemoveIndex("workertask", "belfry_fair"),
                migrations.AddField(
                    "workertask",
                    "is_moved_up",
                    models.BooleanField(db_default=False, help_text="It has an unused turn of its key."),
                ),
                migrations.AddIndex(
                    "workertask",
                    models.Index(
                        name="belfry_fair_lines",
                        fields=["fair_key", "limit_key", "virtual_time", "id"],
                        condition=models.Q(fair_key__isnull=False),
                    ),
                ),
            ],
        ),
    ]
