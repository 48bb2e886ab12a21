from django.db import migrations, models

from tasks_app.migrations._shared import altering


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0019_plain_names")]
    operations = altering(
        ["jobrun"],
        [
            migrations.AddField(
                "jobrun",
                "follows_request",
                models.BooleanField(db_default=False, help_text="It follows a resume or a run for a slot."),
            )
        ],
    )
