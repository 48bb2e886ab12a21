"""Belfry's tables and their constraints."""

from django.apps import apps

from tasks_app.exceptions import NotSetUp

if not apps.apps_ready:
    raise NotSetUp

from tasks_app.models.runs import RunStatus, TaskRun
from tasks_app.models.services import Beat, Queue, Worker
from tasks_app.models.tasks import FutureTask, RecurrentTask, WorkerTask

__all__ = ["Beat", "FutureTask", "Queue", "RecurrentTask", "RunStatus", "TaskRun", "Worker", "WorkerTask"]
