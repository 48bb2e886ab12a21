"""A Django and Celery project. With BENCH_BELFRY it has the two settings that Belfry asks for."""

import os

from .celery_settings import DATABASES, INSTALLED_APPS, SECRET_KEY  # noqa: F401

CELERY_BROKER_URL = os.environ["CELERY_BROKER_URL"]
CELERY_TASK_ACKS_LATE = "BENCH_ACKS_LATE" in os.environ
CELERY_WORKER_PREFETCH_MULTIPLIER = 64  # Celery's best.
if "BENCH_REDIS_RESULTS" in os.environ:
    CELERY_RESULT_BACKEND = CELERY_BROKER_URL
if "BENCH_BELFRY" in os.environ:
    INSTALLED_APPS = [*INSTALLED_APPS, "tasks_app", "django_celery_beat"]
    CELERY_BEAT_SCHEDULER = "tasks_app.beat.Scheduler"
