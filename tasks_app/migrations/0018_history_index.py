"""Building this reads the whole history, so it is done while no other table is locked."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0017_job_params")]
    operations = [
        migrations.AddIndex(
            "taskrun",
            models.Index(
                name="belfry_run_keep",
                fields=["keep_until", "id"],
                condition=models.Q(keep_until__isnull=False),
            ),
        )
    ]
