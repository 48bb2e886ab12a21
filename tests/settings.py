"""Settings of the pytest process and of all that it starts. `support.backend` sets their environment."""

import os

import billiard
import django

from scheduler_project.settings import *  # noqa: F403
from scheduler_project.settings import INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "tests.sample"]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
WHITENOISE_AUTOREFRESH = True  # Or each test client would begin by listing all static files.
SCHEDULER_PURGE_JOBS = False  # They would fire in the middle of a test that runs at their hour.
if os.environ.get("BELFRY_TEST_SPAWN"):  # As on macOS, where Celery is not told.
    billiard.set_start_method("spawn", force=True)
CELERY_WORKER_PROC_ALIVE_TIMEOUT = 60  # On a busy machine, a spawned start takes longer than Celery waits.
CELERY_WORKER_POOL_START_METHOD = os.environ.get("CELERY_WORKER_POOL_START_METHOD", "fork")
CELERY_ACCEPT_CONTENT = ["json", "application/x-scrambled"]  # The second is from `sample.logins`.
CELERY_TASK_ROUTES = {"tests.sample.adopted.render": {"queue": "gpu"}}
_TASKS_API = "django.tasks" if django.VERSION >= (6, 0) else "django_tasks"
TASKS = {
    "default": {"BACKEND": "tasks_app.django_tasks_backend.BelfryBackend", "QUEUES": []},
    "idle": {"BACKEND": f"{_TASKS_API}.backends.dummy.DummyBackend"},
    "patient": {
        "BACKEND": "tasks_app.django_tasks_backend.BelfryBackend",
        "OPTIONS": {"attempts": 2, "backoff": 0},
    },
}
