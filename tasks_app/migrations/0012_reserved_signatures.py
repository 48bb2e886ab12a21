from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0011_canvases")]
    operations = [
        migrations.AddField(
            "sharedsignatures",
            "is_reserved",
            models.BooleanField(db_default=False, help_text="For a group that is still being sent."),
        ),
    ]
