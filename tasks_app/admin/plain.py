from django.contrib import admin

from tasks_app import models
from tasks_app.admin.access import BelfryAdmin

for model, columns, tenant_field in [
    (models.Job, ["name", "is_active", "last_run_at", "last_status"], "tenant"),
    (models.JobRun, ["id", "job", "status", "triggered_at", "error"], "job__tenant"),
    (models.TaskRun, ["task_id", "type", "status", "finished_at", "output"], None),
    (models.WorkerTask, ["id", "type", "queue", "worker"], None),
    (models.FutureTask, ["id", "type", "queue", "execution_time"], None),
    (models.Worker, ["id", "last_seen"], None),
]:
    options = {"list_display": columns, "fields": columns, "tenant_field": tenant_field}
    admin.site.register(model, BelfryAdmin, **options)
