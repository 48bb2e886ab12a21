from django.db import migrations

from tasks_app.migrations._shared import altering
from tasks_app.models.fields import JSONTextField


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0016_keys_and_callbacks")]
    operations = altering(
        ["job", "jobversion", "jobrun"],
        [
            *(
                migrations.AddField(
                    model,
                    "params",
                    JSONTextField("parameters", blank=True, help_text="Their defaults, by name.", null=True),
                )
                for model in ("job", "jobversion")
            ),
            migrations.AddField(
                "jobrun",
                "params",
                JSONTextField(blank=True, help_text="Every parameter's value, masked.", null=True),
            ),
            migrations.AddField(
                "jobrun",
                "given_params",
                JSONTextField(blank=True, help_text="Those that were chosen for it.", null=True),
            ),
        ],
    )
