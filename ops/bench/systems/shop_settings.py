"""A Django and Celery project. With BENCH_BELFRY it has the setting that Belfry asks for."""

import os

from .celery_settings import DATABASES, INSTALLED_APPS, SECRET_KEY  # noqa: F401

ROOT_URLCONF = f"{__package__}.shop_urls"
CELERY_BROKER_URL = os.environ["CELERY_BROKER_URL"]
CELERY_TASK_ACKS_LATE = "BENCH_ACKS_LATE" in os.environ
CELERY_WORKER_PREFETCH_MULTIPLIER = 64  # Celery's best.
if "BENCH_REDIS_RESULTS" in os.environ:
    CELERY_RESULT_BACKEND = CELERY_BROKER_URL
if "BENCH_ADMIN" in os.environ:
    INSTALLED_APPS = [*INSTALLED_APPS, "django.contrib.admin"]
if "BENCH_BELFRY" in os.environ:
    INSTALLED_APPS = [*INSTALLED_APPS, "tasks_app"]
