from django.db import migrations, models

from tasks_app.migrations._shared import altering


def keep_until(model: str) -> migrations.AddField:
    field = models.DateTimeField(null=True, blank=True, help_text="From `keep` or `keep_failed`.")
    return migrations.AddField(model, "keep_until", field)


def keep_index(model: str, name: str) -> migrations.AddIndex:
    has_keep = models.Q(keep_until__isnull=False)
    index = models.Index(name=name, fields=["keep_until", "id"], condition=has_keep)
    return migrations.AddIndex(model, index)


def emptied_at(model: str) -> migrations.AddField:
    field = models.DateTimeField(null=True, blank=True, help_text="Only its outcome is left.")
    return migrations.AddField(model, "emptied_at", field)


class Migration(migrations.Migration):
    dependencies = [("tasks_app", "0014_open_slots")]
    operations = altering(
        ["taskrun", "jobrun", "workflowrun", "taskbatch", "notification"],
        [
            keep_until("taskrun"),
            keep_until("jobrun"),
            keep_index("jobrun", "belfry_job_run_keep"),
            keep_until("workflowrun"),
            keep_index("workflowrun", "belfry_flow_keep"),
            emptied_at("jobrun"),
            emptied_at("workflowrun"),
            migrations.AddField(
                "workflowrun",
                "caller_id",
                models.BigIntegerField(
                    null=True, blank=True, help_text="The task that waits for its result."
                ),
            ),
            migrations.AddField(
                "taskbatch",
                "workflow_run_id",
                models.BigIntegerField(null=True, blank=True, help_text="The run whose map it is."),
            ),
            migrations.AddIndex(
                "taskbatch",
                models.Index(
                    name="belfry_maps_of_run",
                    fields=["workflow_run_id"],
                    condition=models.Q(workflow_run_id__isnull=False),
                ),
            ),
            migrations.AddIndex(
                "notification", models.Index(name="belfry_notification_run", fields=["run_id"])
            ),
        ],
    )
