"""Which class has the pages of each model, and which addresses it has beside Django's usual ones.

Django wants both when a process starts. They stand here so that it need not import the classes for that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from django.db.models import Model
from django.urls import URLPattern, path

from tasks_app import models


class Route(NamedTuple):
    pattern: str  # Below the model's list.
    view: str  # A method of the model's class.
    name: str  # For `reverse`, after "admin:tasks_app_".

    def to(self, view: Callable[..., Any]) -> URLPattern:
        return path(self.pattern, view, name=f"tasks_app_{self.name}")


CLASSES: dict[type[Model], str] = {
    models.ApiToken: "tokens:ApiTokenAdmin",
    models.Beat: "services:BeatAdmin",
    models.FutureTask: "tasks:FutureTaskAdmin",
    models.Job: "jobs:JobAdmin",
    models.JobRun: "job_runs:JobRunAdmin",
    models.LimitOverride: "limits:LimitAdmin",
    models.Notification: "inbox:NotificationAdmin",
    models.Queue: "services:QueueAdmin",
    models.RecurrentTask: "schedules:ScheduleAdmin",
    models.TaskBatch: "batches:TaskBatchAdmin",
    models.TaskCanvas: "canvases:TaskCanvasAdmin",
    models.TaskRun: "tasks:TaskRunAdmin",
    models.Tenant: "tenants:TenantAdmin",
    models.Worker: "services:WorkerAdmin",
    models.WorkerTask: "tasks:WorkerTaskAdmin",
    models.WorkflowRun: "workflows:WorkflowRunAdmin",
}

ROUTES: dict[type[Model], list[Route]] = {
    models.Job: [
        Route("actions/", "log_view", "action_log"),
        Route("add/agent/", "add_agent_view", "job_add_agent"),
        Route("preview/schedule/", "preview_schedule_view", "job_preview_schedule"),
        Route("preview/matches/", "preview_matches_view", "job_preview_matches"),
        Route("<int:job_id>/edit/", "edit_view", "job_edit"),
        Route("<int:job_id>/restore/<int:version>/from/<int:current>/", "restore_view", "job_restore"),
        Route("<int:job_id>/run_for_slot/", "run_for_slot_view", "job_run_for_slot"),
        Route("<int:job_id>/backfill/", "backfill_view", "job_backfill"),
    ],
    models.Notification: [Route("test-mail/", "test_mail_view", "test_mail")],
    models.TaskRun: [Route("failures/", "failures_view", "failures"), Route("types/", "types_view", "types")],
    models.WorkerTask: [Route("all/", "all_tasks_view", "all_tasks")],
}
