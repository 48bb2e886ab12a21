from scheduler_project.settings import *  # noqa: F403
from tests.upgrade.shop import IS_0_1

SCHEDULER_IMPORTS = ["tests.upgrade.shop.tasks"] + ([] if IS_0_1 else ["tests.upgrade.shop.since_0_2"])
SCHEDULER_JOB_FAILURE_EMAIL_TO = ["ops@example.com"]
SCHEDULER_PURGE_JOBS = False
TASKS = {"default": {"BACKEND": "tasks_app.django_tasks_backend.BelfryBackend"}}
