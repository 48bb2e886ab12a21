from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0012_reserved_signatures")]
    operations = [
        migrations.AddField(
            "ratebucket",
            "rate",
            models.BigIntegerField(blank=True, help_text="The digest of the rate's name.", null=True),
        ),
        migrations.AddField(
            "ratebucket",
            "task_id",
            models.BigIntegerField(blank=True, help_text="One of the tasks that it counts.", null=True),
        ),
    ]
