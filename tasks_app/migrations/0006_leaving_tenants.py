from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0005_ready_without_accounts")]
    operations = [
        migrations.CreateModel(
            "Departure",
            [("account", models.TextField(help_text="Its primary key.", primary_key=True, serialize=False))],
            options={"default_permissions": ()},
        ),
        migrations.AddField(
            "notification",
            "read_by_member",
            models.BooleanField(blank=True, help_text="And by no operator so far.", null=True),
        ),
        # Django alone carries out `on_delete`, so the table need not be locked for it.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.AlterField(
                    "notification",
                    "tenant",
                    models.ForeignKey(
                        "tasks_app.tenant",
                        models.SET_NULL,
                        blank=True,
                        null=True,
                        related_name="notifications",
                    ),
                )
            ]
        ),
    ]
