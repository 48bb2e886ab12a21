from scheduler_project.settings import *  # noqa: F403

SCHEDULER_IMPORTS = ["tests.upgrade.shop.tasks"]
SCHEDULER_JOB_FAILURE_EMAIL_TO = ["ops@example.com"]
SCHEDULER_PURGE_JOBS = False
TASKS = {"default": {"BACKEND": "tasks_app.django_tasks_backend.BelfryBackend"}}
